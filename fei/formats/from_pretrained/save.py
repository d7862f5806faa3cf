"""Writes a tuned model in the form that it was published in, so that transformers or timm loads it."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fei.errors import BadArgument, ModelFileError
from fei.filesystem import cannot_write, replacing, write_text
from fei.formats.from_pretrained.tensors import WEIGHTS, read_tensors
from fei.graph.types import FLOAT32, Array
from fei.hub import Repository

_COPIED = (
    *("preprocessor_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model"),
)


def save_pretrained(folder: Path, base: Repository, params: Mapping[str, Array]) -> list[str]:
    """Write the base model's files, with `params` in place of its tensors. Returns the names that it has no place for.

    What the tuned model does not use, such as a pooler, keeps its original values. All floats become float32.
    """
    import safetensors.numpy

    if base.is_local and folder.resolve() == Path(base.name):
        raise BadArgument(f"{folder} holds the model that was tuned. Choose another folder.")
    try:
        original = read_tensors(base)
    except ModelFileError as error:
        raise ModelFileError(f"cannot read the base model {base.name}: {error.message.rstrip('.')}.") from None
    tuned = {name: array for name, array in params.items() if name in original and array.shape == original[name].shape}
    if not tuned:
        raise ModelFileError(f"{base.name} no longer has the tensors that this model was tuned from.")
    tensors = {
        name: np.asarray(array, array.dtype if array.dtype.kind in "iub" else FLOAT32, order="C")
        for name, array in (original | tuned).items()
    }
    config = base.json("config.json") or {}
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from None
    with replacing(folder / WEIGHTS) as draft:
        safetensors.numpy.save_file(tensors, draft, metadata={"format": "pt"})
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    for name in _COPIED:
        if file := base.file(name):
            with replacing(folder / name) as draft:
                draft.write_bytes(file.read_bytes())
    return [name for name in params if name not in tuned]
