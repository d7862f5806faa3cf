"""Writes a tuned model in the form that it was published in, so that transformers or timm loads it."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fei.errors import BadArgument, ModelFileError
from fei.filesystem import cannot_write, release_pages, replacing, write_text
from fei.formats.from_pretrained.load import TASK_HEADS, PretrainedNet
from fei.formats.from_pretrained.tensors import WEIGHTS, read_tensors, write_tensors
from fei.formats.lora import Adapter
from fei.graph.core import Group
from fei.graph.types import FLOAT32, Array

HEAD = "head.safetensors"
_COPIED = (
    *("preprocessor_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model"),
    *("tokenizer.model", "chat_template.jinja", "chat_template.json", "generation_config.json"),
)
_OUTPUT_LAYER = "lm_head.weight"
_CLASS_SETTINGS = ("id2label", "label2id", "num_labels", "problem_type", "label_names", "label_descriptions")
_HAVE_POOLER = ("bert", "roberta", "xlm-roberta", "vit")  # in transformers' AutoModel


class Saved(NamedTuple):
    """The names of the tensors that are in `HEAD`, that the base had and that were left out, and that were made up."""

    head: list[str]
    dropped: list[str]
    added: list[str]


class Parts(NamedTuple):
    """A tuned model's parameters by name: those of the base model and the rest, and the base's tensors that it lost."""

    tuned: list[str]
    head: list[str]
    dropped: list[str]
    keeps_classifier: bool


def split_params(
    base: PretrainedNet, original: Mapping[str, Array], params: Mapping[str, Array], adapters: Sequence[Adapter]
) -> Parts:
    """Tell the base model's `params` from a new head's. Its classifier stays only if the tuned model runs all of it."""
    tuned = [name for name in params if name in base.params and params[name].shape == original[name].shape]
    if not tuned:
        raise ModelFileError(f"{base.repository.name} no longer has the tensors that this model was tuned from.")
    keeps_classifier = "logits" in base.outputs and len(tuned) == len(base.params)
    dropped = [] if keeps_classifier else task_heads(base, original)
    tuned = [name for name in tuned if name not in dropped]
    placed = {*tuned, *(name for adapter in adapters for name in adapter.names)}
    return Parts(tuned, [name for name in params if name not in placed], dropped, keeps_classifier)


def save_pretrained(
    folder: Path,
    base: PretrainedNet,
    params: Mapping[str, Array],
    classes: Sequence[str] = (),
    adapters: Sequence[Adapter] = (),
) -> Saved:
    """Write the base model's files with `params` in place of its tensors, and the other `params` to `HEAD`.

    The `adapters` are merged into their layers. All floats become float32, one tensor at a time.
    """
    repository = base.repository
    if repository.is_local and folder.resolve() == Path(repository.name):
        raise BadArgument(f"{folder} holds the model that was tuned. Choose another folder.")
    original = read_tensors(repository)
    tuned, head, dropped, keeps_classifier = split_params(base, original, params, adapters)
    added = _missing_pooler(base.config, original)
    tensors = {name: x for name, x in original.items() if name not in dropped} | added
    config = dict(base.config) if keeps_classifier else _without_classifier(base.config)
    if _OUTPUT_LAYER not in base.params:
        tensors.pop(_OUTPUT_LAYER, None)  # a copy of the tied embedding, which may have changed
    merged = {f"{adapter.layer}.weight": adapter for adapter in adapters}
    for name, adapter in merged.items():
        if name != adapter.weight:  # a tied output layer, whose adapter must not reach the embedding
            tensors[name], config["tie_word_embeddings"] = original[adapter.weight], False

    def read(name: str) -> Array:
        if adapter := merged.get(name):
            weight: Array = params[adapter.weight] + adapter.delta(params)
            release_pages(params[adapter.weight])
            return weight
        return params[name] if name in tuned else tensors[name]

    if keeps_classifier and not head:
        config |= _class_names(config, classes)
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    copied = {name: file.read_bytes() for name in _COPIED if (file := repository.file(name))}

    save_head(folder, {name: read(name) if name in merged else params[name] for name in head}, classes)
    write_tensors(folder / WEIGHTS, tensors, read)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    for name, content in copied.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
    return Saved(head, dropped, list(added))


def save_head(folder: Path, head: Mapping[str, Array], classes: Sequence[str]) -> None:
    """Make the folder, and write the layers that are no part of the published model, if there are any."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / HEAD).unlink(missing_ok=True)  # an earlier export's would not fit these weights
    except OSError as error:
        raise cannot_write(folder, error) from None
    if head:
        write_tensors(folder / HEAD, head, head.__getitem__, {"classes": json.dumps(list(classes))} if classes else {})


def task_heads(base: PretrainedNet, tensors: Mapping[str, Array]) -> list[str]:
    """The tensors of the base's classifier and other heads, which were trained for the features before tuning."""
    backbone = Group({name: x for name, x in base.outputs.items() if name != "logits"} or base.outputs)
    shared = {*backbone.list_arguments(), *backbone.list_auxiliary_states()}
    return [
        name
        for name in tensors
        if name not in shared and "pooler." not in name and (name in base.params or TASK_HEADS.match(name))
    ]


def _without_classifier(config: Mapping[str, Any]) -> dict[str, Any]:
    bare = {key: value for key, value in config.items() if key not in _CLASS_SETTINGS}
    if "pretrained_cfg" in bare:
        return bare | {"num_classes": 0, "pretrained_cfg": bare["pretrained_cfg"] | {"num_classes": 0}}
    if names := bare.get("architectures"):
        bare["architectures"] = [re.sub(r"For[A-Z]\w*$", "Model", name) for name in names]
    return bare


def _class_names(config: Mapping[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    """The settings that name the outputs of a classifier that was tuned in place."""
    if "pretrained_cfg" in config:
        return {"label_names": list(classes)} if len(classes) == config.get("num_classes") else {}
    if len(classes) != (len(config.get("id2label") or ()) or config.get("num_labels", 2)):
        return {}
    return {"id2label": dict(enumerate(classes)), "label2id": {name: index for index, name in enumerate(classes)}}


def _missing_pooler(config: Mapping[str, Any], tensors: Mapping[str, Array]) -> dict[str, Array]:
    """An identity layer for a pooler that the checkpoint lacks, which transformers would fill at random."""
    first = next((name for name in tensors if "embeddings." in name), None)
    if config.get("model_type") not in _HAVE_POOLER or first is None or any("pooler." in name for name in tensors):
        return {}
    layer, width = first.partition("embeddings.")[0] + "pooler.dense", config.get("hidden_size", 768)
    units = config.get("pooler_output_size") or width
    return {f"{layer}.weight": np.eye(units, width, dtype=FLOAT32), f"{layer}.bias": np.zeros(units, FLOAT32)}
