"""Writes LoRA adapters in the form that peft loads."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from fei.errors import BadArgument
from fei.filesystem import write_text
from fei.formats.from_pretrained.load import PretrainedNet
from fei.formats.from_pretrained.save import Saved, save_head, split_params, task_heads
from fei.formats.from_pretrained.tensors import read_tensors, write_tensors
from fei.formats.lora import Adapter
from fei.graph.types import Array

_LANGUAGE_SCOPES = {"gpt2": "transformer.", "llama": "model.", "qwen2": "model.", "qwen3": "model."}
_BASE_SCOPES = ("bert.", "roberta.", "distilbert.", "vit.", "dinov2.", "resnet.", "transformer.", "model.")
# transformers 5 renames some layers of these models as it loads them. An adapter has both names, for any version.
_ATTENTION_RENAMES = {
    r"attention\.(q|k|v)(uery|ey|alue)$": r"\1_proj",
    r"attention\.output\.dense$": "attention.o_proj",
}
_RENAMES = {
    "vit": _ATTENTION_RENAMES
    | {r"encoder\.layer\.": "layers.", r"intermediate\.dense$": "mlp.fc1", r"output\.dense$": "mlp.fc2"},
    "dinov2": _ATTENTION_RENAMES | {"weights_out$": "down_proj"},
}


def save_adapter(
    folder: Path,
    base: PretrainedNet,
    params: Mapping[str, Array],
    adapters: Sequence[Adapter],
    classes: Sequence[str] = (),
    unchanged: Container[str] = (),
) -> Saved:
    """Write the adapters and their config, and the `params` that are no part of the base to `HEAD`.

    Layers are named as in transformers' model for the base's task if the tuned model keeps the base's own head, and
    otherwise as in its bare `AutoModel`. `unchanged` names the `params` that are known to be the base's.
    """
    original = read_tensors(base.repository)
    parts, base_head = split_params(base, original, params, adapters), task_heads(base, original)
    changed = [x for x in parts.tuned if x not in unchanged and not np.array_equal(params[x], base.params[x])]
    if in_backbone := [name for name in changed if name not in base_head]:
        raise BadArgument(
            f"{in_backbone[0]} is no longer the base model's, so the adapter alone would not give this model. "
            "Use --format safetensors, which writes all the weights."
        )
    head = parts.head + changed
    family = base.config.get("model_type", "")
    scope = _LANGUAGE_SCOPES.get(family) if parts.keeps_classifier else None

    def in_transformers(name: str) -> str:
        if not parts.keeps_classifier:
            return name.partition(".")[2] if name.startswith(_BASE_SCOPES) else name
        # The first GPT-2 checkpoints have no scope, and transformers adds it.
        return scope + name if scope and not name.startswith((scope, "lm_head")) else name

    layers: dict[str, Adapter] = {}
    for adapter in adapters:
        if adapter.layer.endswith(".weights_in"):
            raise BadArgument(f"transformers splits {adapter.layer} in two. Use --format safetensors.")
        name = renamed = in_transformers(adapter.layer)
        for old, new in _RENAMES.get(family, {}).items():
            renamed = re.sub(old, new, renamed)
        layers[name] = layers[renamed] = adapter
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if scope else None,
        "base_model_name_or_path": base.repository.name,
        "revision": None if base.repository.is_local else base.repository.revision,
        "r": adapters[0].rank,
        "lora_alpha": adapters[0].alpha,
        "target_modules": list(layers),
        "fan_in_fan_out": adapters[0].is_transposed,
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{layer}{name.removeprefix(x.layer)}": params[name]
        for layer, x in layers.items()
        for name in x.names
    }
    save_head(folder, {name: params[name] for name in head}, classes)
    write_tensors(folder / "adapter_model.safetensors", tensors, tensors.__getitem__)
    write_text(folder / "adapter_config.json", json.dumps(config, indent=2) + "\n")
    return Saved(head, [], [])
