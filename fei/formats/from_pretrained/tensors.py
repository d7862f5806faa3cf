"""Reads a checkpoint's safetensors files through memory maps, and writes one a tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from fei.errors import ModelFileError
from fei.filesystem import MappedFile, release_pages, replacing
from fei.formats.git_lfs import check_not_lfs_pointer
from fei.graph.types import FLOAT32, Array
from fei.hub import Repository

WEIGHTS = "model.safetensors"
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt", "model.pth")
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "BOOL": "?"}


def read_tensors(repository: Repository) -> dict[str, Array]:
    """Every tensor, as a read-only view of its file in the dtype that it is stored in."""
    if file := repository.file(WEIGHTS):
        return _read_file(file)
    if (index := repository.json(f"{WEIGHTS}.index.json")) is None:
        if pickle := next(filter(repository.has, _PICKLES), None):
            raise ModelFileError(
                f"its weights are only in {pickle}, a pickle, which could run code and which fei never opens. "
                "Use a revision with model.safetensors, or convert it with transformers' save_pretrained"
            )
        if onnx := next(filter(repository.has, _ONNX_FILES), None):
            raise ModelFileError(
                f"it has no {WEIGHTS}, only {onnx}. Give the path of a copy of that file, "
                "with the model's tokenizer.json or preprocessor_config.json beside it"
            )
        offline = "" if repository.is_local else ", or it is not in the cache and the Hub cannot be reached"
        raise ModelFileError(f"it has no {WEIGHTS}{offline}")
    if not isinstance(shards := index.get("weight_map"), dict):
        raise ModelFileError(f"{WEIGHTS}.index.json has no weight_map")
    tensors: dict[str, Array] = {}
    for name in dict.fromkeys(map(str, shards.values())):
        if PurePosixPath(name.replace("\\", "/")).name != name:
            raise ModelFileError(f"the shard {name!r:.200} is outside the model's folder")
        if (file := repository.file(name)) is None:
            raise ModelFileError(f"its shard {name!r:.200} is missing. Download the model again")
        tensors |= _read_file(file)
    return tensors


def write_tensors(
    file: Path, like: Mapping[str, Array], read: Callable[[str], Array], metadata: Mapping[str, str] | None = None
) -> None:
    """Write the tensors that `like` gives the shapes and dtypes of, with floats as float32.

    safetensors' own writer takes all the arrays at once. This one holds only the latest that `read` gave.
    """
    codes = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
    dtypes = {name: x.dtype if x.dtype.kind in "iub" else FLOAT32 for name, x in like.items()}
    names = sorted(like, key=lambda name: -dtypes[name].itemsize)  # which keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in names:
        start, end = end, end + math.prod(like[name].shape) * dtypes[name].itemsize
        header[name] = {"dtype": codes[dtypes[name]], "shape": like[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(file) as draft, draft.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            array = read(name)
            output.write(np.ascontiguousarray(array, dtypes[name]).data)
            release_pages(array)


def _read_file(path: Path) -> dict[str, Array]:
    import safetensors

    with path.open("rb") as file:
        check_not_lfs_pointer(path.name, file.read(64))
    try:
        with safetensors.safe_open(path, "numpy"):  # which checks every offset and size in the header
            data = MappedFile.open(path)
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"{path.name} is cut short or damaged ({error}). Download it again") from None
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(
            data, _dtype(name, entry["dtype"]), math.prod(entry["shape"]), start + entry["data_offsets"][0]
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def _dtype(name: str, code: str) -> np.dtype:
    if code == "BF16":
        import ml_dtypes

        bfloat16: np.dtype = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if code not in _DTYPES:
        raise ModelFileError(f"the tensor {name!r:.200} is {code}. fei reads float32, float16 and bfloat16 weights")
    return np.dtype(_DTYPES[code])
