"""The workloads in fei, through its public API and with its defaults."""

from typing import Any

import numpy as np

import fei
from bench.workloads import MOBILE_BLOCKS, TOKENS, WORKLOADS, Array, Step, Weights, Workload
from fei import sym, zoo
from fei.zoo.blocks import conv_norm


def mobilenet(x: sym.Symbol) -> sym.Symbol:
    with sym.scope("stem"):
        x = sym.clip(conv_norm(x, 16, 3), 0, 6)
    for i, (channels, filters, stride) in enumerate(MOBILE_BLOCKS, 1):
        with sym.scope(f"block{i}"):
            y = sym.clip(conv_norm(x, 4 * channels, 1, 1), 0, 6)
            y = sym.clip(conv_norm(y, 4 * channels, 3, 2, stride=stride, groups=4 * channels), 0, 6)
            y = conv_norm(y, filters, 1, 3)
            x = y + x if channels == filters else y
    return sym.fully_connected(sym.global_avg_pool(x), 10, name="head")


NETWORKS = {
    "mlp": zoo.mlp,
    "wide": lambda x: zoo.mlp(x, hidden=[1024, 1024]),
    "lenet": zoo.lenet,
    "resnet20": lambda x: zoo.resnet(x, 10, depth=20, shortcut="projection"),
    "mobilenet": mobilenet,
    "lstm": lambda x: zoo.lstm_language_model(x, TOKENS, width=64, hidden=256),
    "transformer": lambda x: zoo.gpt(x, TOKENS, context=64, width=128, heads=4, layers=2),
}


def build(
    workload: Workload, weights: Weights | None = None, threads: int | None = None, **settings: Any
) -> tuple[fei.Module, fei.optim.Optimizer]:
    """A workload's module and optimizer."""
    logits = NETWORKS[workload.name](sym.variable("data"))
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    data = {"data": (None, *workload.data_shape[1:])}
    module = fei.Module(logits, loss, data=data, labels=["label"], params=weights, threads=threads, **settings)
    return module, getattr(fei.optim, workload.optimizer)(**workload.settings)


def make_step(workload: Workload, weights: Weights | None, **settings: Any) -> Step:
    """One call of `train_step`, in a module with these settings."""
    module, optimizer = build(workload, weights, **settings)

    def step(data: Array, labels: Array) -> float:
        return float(module.train_step({"data": data, "label": labels}, optimizer)["loss"])

    return step


def random_dataset(name: str, batches: int) -> fei.data.ArrayDataset:
    """So many batches for a workload that classifies rows."""
    (size, *shape), rng = WORKLOADS[name].data_shape, np.random.default_rng(0)
    arrays = {
        "data": rng.standard_normal((size * batches, *shape), np.float32),
        "label": rng.integers(10, size=size * batches),
    }
    return fei.data.ArrayDataset(arrays, batch_size=size, shuffle=True)
