"""The checkpoint file: named arrays and a JSON document in one safetensors file. See docs/checkpoints.md."""

import contextlib
import hashlib
import json
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fei.errors import CheckpointError
from fei.filesystem import PathLike, cannot_write, replacing
from fei.formats.base_weights import checksum
from fei.graph.types import Array

FORMAT = "fei-checkpoint"
VERSIONS = ("1", "2")
LATEST = "last.fei"  # where a run resumes from
FINAL = "final.fei"  # the model that a run ended with, if that is not its last epoch's


@dataclass
class Contents:
    """The JSON document and the arrays of a checkpoint. Array names have a group prefix: `param/fc1.weight`."""

    document: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)

    def add(self, group: str, arrays: Mapping[str, Any]) -> None:
        """Store arrays under the prefix `group`."""
        self.arrays.update({f"{group}/{name}": array for name, array in arrays.items()})

    def group(self, group: str) -> dict[str, Array]:
        """The arrays under the prefix `group`, with the prefix removed."""
        return {name[len(group) + 1 :]: array for name, array in self.arrays.items() if name.startswith(f"{group}/")}


def locate(path: PathLike) -> Path:
    """The path of a checkpoint file, given the file or its folder. A folder stands for final.fei, or else last.fei."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    return path / FINAL if (path / FINAL).exists() else path / LATEST


def write(path: PathLike, contents: Contents) -> None:
    """Write a checkpoint atomically, with a checksum for the document and for each array."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    file = locate(path)
    # safetensors writes the raw buffer, which would scramble a non-contiguous array.
    arrays = {name: np.asarray(array, order="C") for name, array in contents.arrays.items()}
    checksums = {name: checksum(array) for name, array in arrays.items()}
    try:
        text = json.dumps(contents.document | {"checksums": checksums}, default=plain_number)
    except (TypeError, ValueError) as error:
        advice = "Scores and a callback's memory must be numbers, text, lists and dicts."
        raise CheckpointError(f"cannot save {file}: {error}. {advice}") from None
    # Only a file that leaves out a base's weights needs a reader of version 2.
    modules = contents.document.get("modules", {"": contents.document})
    version = "2" if any("bases" in document for document in modules.values()) else "1"
    header = {"format": FORMAT, "version": version, "document": text, "sha256": _digest(text)}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(file, error) from None
    with replacing(file) as draft:
        draft.touch()
        mode = stat.S_IMODE(draft.stat().st_mode)  # follows the umask; safetensors would create a private file
        try:
            save_file(arrays, draft, header)
        except SafetensorError as error:
            raise OSError(str(error).rpartition(": ")[2]) from None
        with contextlib.suppress(OSError):  # some network and removable drives have no modes
            draft.chmod(mode)


def plain_number(value: Any) -> Any:
    """A `default` hook for `json.dumps` that converts NumPy scalars to Python numbers."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 and value.dtype.kind in "fiub":
        return value.item()
    raise TypeError(f"JSON cannot hold {value!r:.80}")


def read(path: PathLike) -> Contents:
    """Read a checkpoint and verify its checksums."""
    from safetensors import SafetensorError, safe_open

    file = locate(path)
    if not file.is_file():
        raise CheckpointError(f"there is no checkpoint at {file}.")
    try:
        with safe_open(file, "numpy") as opened:
            document = _document(file, opened.metadata() or {})
            arrays = {name: opened.get_tensor(name) for name in list(opened.keys())}
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}.") from None
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two for a dtype that NumPy lacks
        if file.suffix in (".onnx", ".params", ".json"):
            raise CheckpointError(f"{file} is not a checkpoint. Use fei.load_onnx or fei.load_mxnet.") from None
        raise CheckpointError(f"{file} is not a whole checkpoint. It may have been cut short ({error}).") from None
    checksums = document.pop("checksums")
    for name in sorted(checksums.keys() | arrays.keys()):
        if name not in arrays or checksums.get(name) != checksum(arrays[name]):
            raise CheckpointError(f"{file} is damaged: {name!r} does not match its checksum.")
    return Contents(document, arrays)


def _document(file: Path, header: Mapping[str, str]) -> dict[str, Any]:
    if header.get("format") != FORMAT:
        raise CheckpointError(f"{file} is a safetensors file, but not a fei checkpoint.")
    if header.get("version") not in VERSIONS:
        raise CheckpointError(f"{file} has format version {header.get('version')!r:.20}, and needs a newer fei.")
    if header.get("sha256") != _digest(header.get("document", "")):
        raise CheckpointError(f"{file} is damaged: its settings do not match their checksum.")
    try:
        document = json.loads(header["document"])
    except (KeyError, ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or not isinstance(document.get("checksums"), dict):
        raise CheckpointError(f"{file} is damaged: its settings cannot be read.")
    return document


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
