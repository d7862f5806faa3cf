"""Reads ONNX tensors as arrays. Checks each declared size against the file before allocating."""

import math
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from fei.errors import ModelFileError
from fei.formats.git_lfs import check_not_lfs_pointer
from fei.graph.types import FLOAT32, FLOAT64, Array, DType

# A tiny sparse tensor can declare any size, so the total growth from densifying is limited.
_SPARSE_BYTES = 1 << 28
_SPARSE_GROWTH = 1000
_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


def dtype_of(code: int, owner: str) -> DType:
    """The dtype that fei computes in for an ONNX type. Low-precision floats become float32."""
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)
    if name == "DOUBLE":
        return FLOAT64
    if "FLOAT" in name:
        return FLOAT32
    if name in _BITS:
        return np.dtype("uint8" if name.startswith("U") else "int8")
    if "INT" in name or name == "BOOL":
        return np.dtype(name.lower())
    raise ModelFileError(f"{owner} has the element type {name.lower()}, but fei computes only with real numbers")


class TensorReader:
    """Reads the tensors of the model at `path`, which is None for a model in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._sparse_left = _SPARSE_BYTES
        self._bytes_read: dict[Path, int] = {}

    def dense(self, tensor: TensorProto) -> Array:
        """Read a dense tensor, from the model or from an external data file."""
        owner = f"the tensor {tensor.name!r:.200}"
        dtype, count = dtype_of(tensor.data_type, owner), _count(list(tensor.dims), owner)
        stored = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        bits = _BITS.get(TensorProto.DataType.Name(tensor.data_type), stored.itemsize * 8)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, -(-count * bits // 8), owner)
            if bits >= 8:
                return np.frombuffer(data, stored.newbyteorder("<")).astype(dtype).reshape(tensor.dims)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        wrong = ModelFileError(f"the data of {owner} does not fit its shape {tuple(tensor.dims)}")
        if count * min(bits, 8) > tensor.ByteSize() * 8:
            raise wrong
        try:
            return numpy_helper.to_array(tensor).astype(dtype)
        except (ValueError, TypeError):
            raise wrong from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        """Read a sparse tensor as a dense array."""
        owner, shape = f"the sparse tensor {tensor.values.name!r:.200}", tuple(tensor.dims)
        values, indices, count = self.dense(tensor.values), self.dense(tensor.indices), _count(list(shape), owner)
        self._sparse_left -= max(0, count * values.itemsize - _SPARSE_GROWTH * values.nbytes)
        if self._sparse_left < 0:
            raise ModelFileError(f"{owner} has the shape {shape}, which is too large for the little that it holds")
        array = np.zeros(shape, values.dtype)
        try:
            if values.shape != indices.shape[:1] or (indices < 0).any():
                raise IndexError
            array.flat[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
        except (ValueError, IndexError, TypeError):
            raise ModelFileError(f"the indices of {owner} do not fit its shape {shape}") from None
        return array

    def _external(self, tensor: TensorProto, size: int, owner: str) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._locate(entries.get("location", ""), owner)
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        with file.open("rb") as stream:
            check_not_lfs_pointer(entries["location"], stream.read(64))
            available = file.stat().st_size
            if length != size or not 0 <= offset <= available - size:
                raise ModelFileError(
                    f"{owner} needs {size} bytes, but is given {length} from byte {offset} of {file.name}, "
                    f"which has {available}. The data file is cut short, or belongs to another model"
                )
            # Tied tensors may share bytes. The limit keeps a small file from filling the memory.
            self._bytes_read[file] = self._bytes_read.get(file, 0) + size
            if self._bytes_read[file] > 8 * available + _SPARSE_BYTES:
                raise ModelFileError(f"the tensors in {file.name} add up to far more than that file holds")
            stream.seek(offset)
            return stream.read(size)

    def _locate(self, location: str, owner: str) -> Path:
        if self._path is None:
            raise ModelFileError(f"the data of {owner} is in another file, so give load_onnx the model's path")
        file = (self._path.parent / location).resolve()
        written = PureWindowsPath(location)  # accepts both kinds of slash
        model = self._path.resolve()
        # A Hugging Face cache links the model and its data into one folder of blobs.
        is_cached = file.parent == model.parent and model.parent.name == "blobs"
        for folder in self._path.absolute().parents:
            if folder.name == "snapshots":  # or into the blobs of its repository, and those that repositories share
                is_cached |= any(file.is_relative_to(root.resolve() / "blobs") for root in folder.parents[:2])
        if not file.exists() and self._path.is_symlink():
            return TensorReader(self._path.parent / self._path.readlink())._locate(location, owner)
        is_inside = file.is_relative_to(self._path.parent.resolve()) or is_cached
        if written.anchor or ".." in written.parts or not is_inside:
            raise ModelFileError(f"the data of {owner} is in {location!r:.200}, which is outside the model's folder")
        if not file.is_file():
            raise ModelFileError(f"the data file {location!r:.200} is missing. Put it in the model's folder")
        return file


def _count(dims: list[int], owner: str) -> int:
    if len(dims) > 32 or any(dim < 0 for dim in dims):
        raise ModelFileError(f"{owner} cannot have the shape {tuple(dims)!r:.200}")
    return math.prod(dims)
