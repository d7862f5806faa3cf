"""Writes a tuned model in the form that it was published in, so that transformers or timm loads it."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fei.errors import BadArgument, ModelFileError
from fei.filesystem import cannot_write, replacing, write_text
from fei.formats.from_pretrained.load import PretrainedNet
from fei.formats.from_pretrained.tensors import WEIGHTS, read_tensors
from fei.graph.core import Group
from fei.graph.types import FLOAT32, Array

HEAD = "head.safetensors"
_COPIED = (
    *("preprocessor_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model"),
)
_OTHER_TASKS = re.compile(r"(cls|lm_head|vocab_\w+|qa_outputs|(pre_)?classifier|decoder)\.")
_CLASS_SETTINGS = ("id2label", "label2id", "num_labels", "problem_type", "label_names", "label_descriptions")
_HAVE_POOLER = ("bert", "roberta", "xlm-roberta", "vit")  # in transformers' AutoModel


class Saved(NamedTuple):
    """The names of the tensors that are in `HEAD`, that the base had and that were left out, and that were made up."""

    head: list[str]
    dropped: list[str]
    added: list[str]


def save_pretrained(
    folder: Path, base: PretrainedNet, params: Mapping[str, Array], classes: Sequence[str] = ()
) -> Saved:
    """Write the base model's files with `params` in place of its tensors, and the other `params` to `HEAD`.

    The base's classifier stays only if the tuned model runs all of it. All floats become float32.
    """
    repository = base.repository
    if repository.is_local and folder.resolve() == Path(repository.name):
        raise BadArgument(f"{folder} holds the model that was tuned. Choose another folder.")
    original = read_tensors(repository)
    tuned = {name: x for name, x in params.items() if name in base.params and x.shape == base.params[name].shape}
    if not tuned:
        raise ModelFileError(f"{repository.name} no longer has the tensors that this model was tuned from.")
    keeps_classifier = "logits" in base.outputs and tuned.keys() == base.params.keys()
    dropped = [] if keeps_classifier else _task_heads(base, original)
    tensors = {name: tuned.get(name, x) for name, x in original.items() if name not in dropped}
    head = {name: x for name, x in params.items() if name not in tuned or name in dropped}
    added = _missing_pooler(base.config, tensors)
    config = dict(base.config) if keeps_classifier else _without_classifier(base.config)
    if keeps_classifier and not head:
        config |= _class_names(config, classes)
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    copied = {name: file.read_bytes() for name in _COPIED if (file := repository.file(name))}

    try:
        folder.mkdir(parents=True, exist_ok=True)
        _save_tensors(folder / WEIGHTS, tensors | added, {})
        (folder / HEAD).unlink(missing_ok=True)  # an earlier export's would not fit these weights
    except OSError as error:
        raise cannot_write(folder, error) from None
    if head:
        _save_tensors(folder / HEAD, head, {"classes": json.dumps(list(classes))} if classes else {})
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    for name, content in copied.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
    return Saved(list(head), dropped, list(added))


def _task_heads(base: PretrainedNet, tensors: Mapping[str, Array]) -> list[str]:
    """The tensors of the base's classifier and other heads, which were trained for the features before tuning."""
    backbone = Group({name: x for name, x in base.outputs.items() if name != "logits"} or base.outputs)
    shared = {*backbone.list_arguments(), *backbone.list_auxiliary_states()}
    return [
        name
        for name in tensors
        if name not in shared and "pooler." not in name and (name in base.params or _OTHER_TASKS.match(name))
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


def _save_tensors(file: Path, tensors: Mapping[str, Array], metadata: dict[str, str]) -> None:
    import safetensors.numpy

    arrays = {
        key: np.asarray(x, x.dtype if x.dtype.kind in "iub" else FLOAT32, order="C") for key, x in tensors.items()
    }
    with replacing(file) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        safetensors.numpy.save_file(arrays, draft, metadata={"format": "pt"} | metadata)
        draft.chmod(mode)  # safetensors ignores the umask, and lets only the owner read
