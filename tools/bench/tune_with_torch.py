"""Fine-tuning as a PyTorch user would write it: transformers and peft, float32, fused AdamW and channels last."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from bench.pretrained import LORA, Tuning, adapter_start
from bench.workloads import Array

Batch = dict[str, torch.Tensor]

torch.set_flush_denormal(True)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Model(torch.nn.Module):
    """The pretrained model with its head or its adapter. It returns the loss."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.kind = tuning.kind
        if tuning.kind == "language":
            import peft

            base = transformers.AutoModelForCausalLM.from_pretrained(tuning.name, dtype=torch.float32)
            lora = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules=LORA["targets"])
            self.base = peft.get_peft_model(base, lora)
            for name, weight in self.base.named_parameters():
                if "lora_A" in name:
                    weight.data.copy_(torch.from_numpy(adapter_start(name, weight.shape)))
            return
        options = {} if "resnet" in tuning.name else {"add_pooling_layer": False}
        self.base = transformers.AutoModel.from_pretrained(tuning.name, **options).to(memory_format=torch.channels_last)
        config = self.base.config
        self.head = torch.nn.Linear(getattr(config, "hidden_sizes", [0])[-1] or config.hidden_size, tuning.classes)
        torch.nn.init.zeros_(self.head.weight), torch.nn.init.zeros_(self.head.bias)

    def forward(self, batch: Batch) -> torch.Tensor:
        if self.kind == "image":
            output = self.base(batch["pixel_values"].contiguous(memory_format=torch.channels_last))
            hidden = output.last_hidden_state
            logits = self.head(output.pooler_output.flatten(1) if hidden.ndim == 4 else hidden[:, 0])
        elif self.kind == "text":
            hidden, mask = self.base(batch["input_ids"], batch["attention_mask"])[0], batch["attention_mask"][..., None]
            logits = self.head((hidden * mask).sum(1) / mask.sum(1))
        else:
            logits = self.base(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), batch["label"].flatten(), ignore_index=-1)


def trainer(model: Model, tuning: Tuning, compiled: bool = False) -> Callable[[Batch], float]:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, tuning.rate, weight_decay=0.01, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        (loss := forward(batch)).backward()
        optimizer.step()
        return loss.item()

    return step


def make_step(tuning: Tuning, compiled: bool = False) -> Callable[[dict[str, Array]], float]:
    """One training step on NumPy arrays."""
    step = trainer(Model(tuning), tuning, compiled)
    return lambda batch: step({key: torch.from_numpy(array) for key, array in batch.items()})


def read_texts(tuning: Tuning, file: Path) -> list[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.name)
    rows, examples = [json.loads(line) for line in file.read_text("utf-8").splitlines()], []
    topics = sorted({row.get("topic") for row in rows})
    for row in rows:
        if tuning.kind == "text":
            ids = tokenizer(row["text"], truncation=True, max_length=tuning.max_length)["input_ids"]
            label: Any = topics.index(row["topic"])
        else:
            ids = tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]  # up to the answer's end token
            start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"])
            ids, label = ids[:-1][: tuning.max_length], ([-1] * (start - 1) + ids[start:])[: tuning.max_length]
        example = {"input_ids": ids, "attention_mask": [1] * len(ids), "label": label}
        examples.append({key: torch.tensor(value) for key, value in example.items()})
    return examples


def read_images(tuning: Tuning, folder: Path) -> list[Batch]:
    processor, examples = transformers.ConvNextImageProcessorPil.from_pretrained(tuning.name), []
    for label, place in enumerate(sorted(folder.iterdir())):
        for file in sorted(place.iterdir(), key=lambda file: file.name):
            pixels = processor(Image.open(file), return_tensors="pt")["pixel_values"][0]
            examples.append({"pixel_values": pixels, "label": torch.tensor(label)})
    return examples


def collate(examples: list[Batch]) -> Batch:
    def join(key: str) -> torch.Tensor:
        values = [example[key] for example in examples]
        if values[0].ndim != 1:
            return torch.stack(values)
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=-1 if key == "label" else 0)

    return {key: join(key) for key in examples[0]}


def run_job(tuning: Tuning, folder: Path, out: Path, by_length: bool = False) -> float:
    """Train for one epoch, save, and return the validation loss. `by_length` makes batches of similar lengths."""
    torch.manual_seed(0)
    model, rng = Model(tuning), np.random.default_rng(0)

    def batches(split: str) -> list[list[Batch]]:
        is_image = tuning.kind == "image"
        rows = read_images(tuning, folder / split) if is_image else read_texts(tuning, folder / f"{split}.jsonl")
        rows = [rows[i] for i in rng.permutation(len(rows))]
        rows = sorted(rows, key=lambda row: len(row["input_ids"])) if by_length else rows
        groups = [rows[start : start + tuning.batch_size] for start in range(0, len(rows), tuning.batch_size)]
        return [groups[i] for i in rng.permutation(len(groups))] if by_length else groups

    step = trainer(model, tuning)
    for group in batches("train"):
        step(collate(group))
    with torch.inference_mode():
        scores = [(model.eval()(batch).item(), (batch["label"] >= 0).sum()) for batch in map(collate, batches("val"))]
    model.base.save_pretrained(out)
    return float(sum(loss * count for loss, count in scores) / sum(count for _, count in scores))
