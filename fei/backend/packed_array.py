"""`PackedArray`, a float32 matrix that is held in a smaller form, and the quantizer that makes one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fei.filesystem import release_pages
from fei.graph.types import FLOAT32, Array
from fei.ops.math.dequantize import STORAGES, Dequantize

_CHUNK = 1 << 16  # elements at a time, which stay in the cache
_BLOCKS = {4: 32, 8: 64}  # elements for each scale, by bits


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only float32 matrix, held as the inputs `parts` of `op`. It is widened whenever NumPy asks for it.

    If `is_transposed`, the stored rows are its columns. `origin` is the checksum of the matrix that was quantized.
    """

    op: Dequantize
    parts: tuple[Array, ...]
    is_transposed: bool = False
    origin: str = ""

    dtype = FLOAT32
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the float32 matrix."""
        rows, width = len(self.parts[0]), self.op.width
        return (width, rows) if self.is_transposed else (rows, width)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.shape[0] * self.shape[1]

    @property
    def nbytes(self) -> int:
        """The memory that the stored form takes."""
        return sum(part.nbytes for part in self.parts)

    @property
    def is_quantized(self) -> bool:
        """Whether it is stored as integers, rather than as half floats."""
        return STORAGES[self.op.storage].is_quantized

    def pieces(self) -> Iterator[Array]:
        """Small arrays whose bytes identify the values: those of float32 for half floats, and else the parts."""
        if self.is_quantized:
            yield from self.parts
        else:
            yield from (self.parts[0][rows].astype(FLOAT32) for rows in _chunks(*self.shape))
            release_pages(self.parts[0])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        result = np.empty((len(self.parts[0]), self.op.width), FLOAT32)
        for rows in _chunks(*result.shape):
            result[rows] = self._widen(*(part[rows] for part in self.parts))
        release_pages(self.parts[0])
        return np.asarray(result.T if self.is_transposed else result, dtype, order="C")

    def _widen(self, codes: Array, *settings: Array) -> Array:
        if not settings:
            return codes
        bits, (scales, zeros) = STORAGES[self.op.storage].bits, settings
        steps = _unpack(codes, bits).reshape(*scales.shape, -1).astype(FLOAT32)
        steps -= _unpack(zeros, bits)[:, : self.op.blocks, None]
        steps *= scales[..., None]
        return steps.reshape(len(codes), -1)[:, : self.op.width]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, PackedArray) for x in options.get("out", ())):
            raise ValueError("this array is read-only. Change a copy of it.")
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, PackedArray) else x for x in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base" or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._read_only(), name)

    def __getitem__(self, key: Any) -> Any:
        return self._read_only()[key]

    def __iter__(self) -> Iterator[Array]:
        return iter(self._read_only())

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<float32 array of the shape {self.shape}, stored as {self.op.storage}>"

    def _read_only(self) -> Array:
        array = np.asarray(self)
        array.flags.writeable = False  # a write would be lost
        return array


def as_stored(tensor: Array) -> "Array | PackedArray":
    """A tensor as float32. A matrix of half floats stays as it is stored."""
    if tensor.ndim == 2 and tensor.size and tensor.dtype.name in ("bfloat16", "float16"):
        return PackedArray(Dequantize(tensor.dtype.name, tensor.shape[1]), (tensor,))
    return tensor.astype(FLOAT32, copy=False)


def quantize(matrix: Array, bits: int, transpose: bool = False) -> PackedArray:
    """Round a matrix to 4 or 8 bits, in blocks along its rows, or along its columns with `transpose`.

    The layout is that of ONNX Runtime's MatMulNBits. Raises ValueError if an element is not finite.
    """
    source = matrix.T if transpose else matrix
    count, width = source.shape
    op = Dequantize(f"uint{bits}", width, _BLOCKS[bits])
    codes = np.empty((count, op.blocks * op.block * bits // 8), np.uint8)
    scales, zeros = np.empty((count, op.blocks), FLOAT32), np.empty((count, op.blocks), np.uint8)
    for index, rows in enumerate(_chunks(count, width)):
        values = source[rows].astype(FLOAT32, order="C")
        if width % op.block:
            values = np.pad(values, ((0, 0), (0, -width % op.block)))
        # With a block in each column, every reduction and broadcast runs along long rows.
        steps, scale, zero = _round_columns(values.reshape(-1, op.block).T.copy(), bits)
        steps = steps if bits == 8 else steps[::2] + 16 * steps[1::2]
        codes[rows] = steps.astype(np.uint8).T.reshape(len(values), -1)
        scales[rows], zeros[rows] = scale.reshape(-1, op.blocks), zero.reshape(-1, op.blocks)
        if index % 64 == 63:
            release_pages(matrix)
    release_pages(matrix)
    if bits == 4:
        zeros = np.pad(zeros, ((0, 0), (0, op.blocks % 2)))
        zeros = (zeros[:, ::2] | zeros[:, 1::2] << 4).astype(np.uint8)
    return PackedArray(op, (codes, scales, zeros), transpose)


def _round_columns(x: Array, bits: int) -> tuple[Array, Array, Array]:
    """Codes, scales and zero points that span each column's range. The scales are then refitted by least squares."""
    top, low, high = 2**bits - 1, np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    if not np.isfinite(high - low).all():
        raise ValueError("it has values that are not finite")
    unit = np.maximum((high - low) / top, np.finfo(FLOAT32).tiny)
    x /= unit
    zero = np.rint(-low / unit)
    steps = np.rint(x)
    np.minimum(steps, top - zero, out=steps)
    # Plain sums, since the rounding of a dot product differs among CPUs, and checkpoints hash the result.
    scale = (steps * x).sum(0) / np.maximum((steps * steps).sum(0), 1)
    return steps + zero, scale * unit, zero


def _unpack(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes
    return np.stack([codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).reshape(len(codes), -1)


def _chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK // width)
    return (slice(start, start + step) for start in range(0, rows, step))
