"""The published models that the benchmark fine-tunes, and how."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bench.workloads import Array

LORA = {"rank": 8, "alpha": 16, "targets": ["q_proj", "v_proj"]}


@dataclass(frozen=True)
class Tuning:
    """A model with a new head of `classes`, all of which trains, or a language model with LoRA. AdamW trains both."""

    name: str
    kind: Literal["text", "image", "language"]
    rate: float
    step_shape: tuple[int, ...]  # of the batch whose one step is timed
    classes: int = 0
    batch_size: int = 16
    max_length: int = 128


MODELS = {
    "minilm": Tuning("sentence-transformers/all-MiniLM-L6-v2", "text", 1e-4, (16, 64), classes=5),
    "resnet": Tuning("microsoft/resnet-50", "image", 2e-3, (16, 3, 224, 224), classes=4),
    "vit": Tuning("google/vit-base-patch16-224", "image", 2e-5, (8, 3, 224, 224), classes=4),
    "smollm": Tuning("HuggingFaceTB/SmolLM2-135M-Instruct", "language", 1e-3, (4, 128), batch_size=4, max_length=256),
}


def adapter_start(name: str, shape: tuple[int, ...]) -> Array:
    """A `lora_A` matrix as PEFT draws it, but the same in each framework."""
    layer = name[name.index("layers.") : name.index(".lora_A")]
    return np.random.default_rng(list(layer.encode())).uniform(-1, 1, shape).astype("float32") / shape[1] ** 0.5
