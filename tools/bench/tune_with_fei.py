"""Fine-tuning with fei, through its public API and with its defaults."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fei
from bench.pretrained import LORA, Tuning, adapter_start
from bench.workloads import Array
from fei import sym


def build(tuning: Tuning) -> tuple[Any, fei.Module]:
    net, label = fei.load_pretrained(tuning.name), sym.variable("label")
    if tuning.kind == "language":
        net = fei.lora(net, LORA["rank"], LORA["alpha"], [f"*.{name}" for name in LORA["targets"]])
        logits = net.outputs["logits"]
        loss = sym.softmax_cross_entropy(logits, label, ignore_label=-1)
    else:
        weight = sym.variable("head.weight", init=fei.init.Zeros())
        logits = sym.fully_connected(net.outputs["pooled"], tuning.classes, weight=weight, name="head")
        loss = sym.softmax_cross_entropy(logits, label)
    module = fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params)
    shapes = {name: x.buffer.type.shape for name, x in module.binding.trained.items() if "lora_A" in name}
    module.set_params({name: adapter_start(name, shape) for name, shape in shapes.items()})
    return net, module


def make_step(tuning: Tuning) -> Callable[[dict[str, Array]], float]:
    """One call of `train_step`."""
    (net, module), optimizer = build(tuning), fei.optim.AdamW(tuning.rate, weight_decay=0.01)
    return lambda batch: module.train_step({key: batch[key] for key in (*net.inputs, "label")}, optimizer)["loss"]


def run_job(tuning: Tuning, folder: Path, out: Path) -> float:
    """Train for one epoch, save, and return the validation loss."""
    net, module = build(tuning)

    def read(split: str, like: Any = None) -> fei.data.Dataset:
        file, options = folder / f"{split}.jsonl", {"tokenizer": net, "max_length": tuning.max_length}
        if tuning.kind == "text":
            return fei.data.texts(file, "text", "topic", like=like, **options)
        if tuning.kind == "language":
            return fei.data.chats(file, **options)
        images = fei.data.image_folder(folder / split, like=net)
        return images.map(lambda batch: {"pixel_values": batch["data"], "label": batch["label"]})

    train = read("train")
    order = np.random.default_rng(0).permutation(train.rows)  # PyTorch's, so that the losses can be compared
    train = train.select(order).rebatch(tuning.batch_size)
    val, optimizer = read("val", train).rebatch(tuning.batch_size), fei.optim.AdamW(tuning.rate, weight_decay=0.01)
    return module.fit_dataset(train, val, optimizer=optimizer, epochs=1, run_dir=out, progress=False)[-1]["val_loss"]
