"""Discrete Fourier transforms as matmuls, and window functions. The last axis holds the real and imaginary parts."""

import math

from fei.formats.from_onnx.converters.registry import Unconverted, converts, static_list
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import FLOAT32, FLOAT64, INT64, one_axis
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.math.logic import where
from fei.ops.math.trigonometric import cos, sin
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import as_length, min_dim
from fei.ops.tensor.gather_scatter import gather_rows
from fei.ops.tensor.manipulation import moveaxis, stack
from fei.ops.tensor.slicing import slice_axis

# A longer transform would need a matrix of hundreds of megabytes.
_MAX_LENGTH = 4096
_WINDOWS = {"HannWindow": (0.5, 0.5, 0), "HammingWindow": (25 / 46, 21 / 46, 0), "BlackmanWindow": (0.42, 0.5, 0.08)}


def _count(x: Symbol) -> DimSize:
    return as_length(cast(reshape(x, ()), INT64))


def _transform(x: Symbol, size: DimSize, inverse: bool, onesided: bool) -> Symbol:
    """The DFT along the second last axis, which is truncated or zero-padded to `size`."""
    if isinstance(size, int) and size > _MAX_LENGTH:
        raise Unconverted(f"a transform of more than {_MAX_LENGTH} points")
    parts, half = length(x, -1), size // 2 + 1
    given = min_dim(length(x, -2), half if inverse and onesided else size)
    results = half if onesided and not inverse else size
    rows = reshape(Iota()(given), (given, 1))
    # The twiddle factors are computed once in float64, and gathered into the matrix.
    angles = cast(Iota()(size), FLOAT64) * (2 * math.pi if inverse else -2 * math.pi) / size
    real, imaginary = (gather_rows(cast(f(angles), x.dtype), rows * Iota()(results) % size, 0) for f in (cos, sin))
    if inverse and onesided:  # most bins also represent their complex conjugates
        times = cast(where((rows == 0) | (2 * rows == size), 1, 2), x.dtype)
        blocks = [[real * times], [-imaginary * times]]
    else:
        blocks = [[real, imaginary], [-imaginary, real]]
    matrix = slice_axis(stack([stack(row, 2) for row in blocks], 1), 1, 0, parts)
    leading, width = lengths(x)[:-2], len(blocks[0])
    flat = reshape(slice_axis(x, -2, 0, given), (*leading, given * parts))
    y = reshape(flat @ reshape(matrix, (given * parts, results * width)), (*leading, results, width))
    return y / size if inverse else y


@converts("DFT")
def _dft(node: NodeDef, x: Symbol, size: Symbol | None = None, axes: Symbol | None = None) -> Symbol:
    axis = node.get("axis", -2 if node.opset >= 20 else 1) if axes is None else static_list(axes, "axis")[0]
    axis, inverse, onesided = one_axis(axis, x.ndim), bool(node.get("inverse")), bool(node.get("onesided"))
    usual = 2 * (length(x, axis) - 1) if inverse and onesided else length(x, axis)
    y = _transform(moveaxis(x, axis, -2), usual if size is None else _count(size), inverse, onesided)
    return moveaxis(y, -2, axis)


@converts("STFT")
def _stft(node: NodeDef, x: Symbol, step: Symbol, window: Symbol | None = None, frame: Symbol | None = None) -> Symbol:
    x = reshape(x, (*lengths(x), 1)) if x.ndim == 2 else x  # PyTorch leaves the last axis out
    size = length(window, 0) if window is not None else length(x, 1) if frame is None else _count(frame)
    starts = Iota()((length(x, 1) - size) // _count(step) + 1) * _count(step)
    frames = gather_rows(x, reshape(starts, (-1, 1)) + Iota()(size), 1)
    if window is not None:
        frames *= reshape(window, (size, 1))
    return _transform(frames, size, False, bool(node.get("onesided", 1)))


@converts(*_WINDOWS)
def _window(node: NodeDef, size: Symbol) -> Symbol:
    if (dtype := {1: FLOAT32, 11: FLOAT64}.get(node.get("output_datatype", 1))) is None:
        raise Unconverted("a window that is not float32 or float64")
    level, first, second = _WINDOWS[node.op_type]
    if node.op_type == "HammingWindow" and node.opset >= 29:
        level, first = node.get("alpha", 0.54), node.get("beta", 0.46)
    period = _count(size) - (0 if node.get("periodic", 1) else 1)
    angles = cast(Iota()(_count(size)), FLOAT64) * (2 * math.pi) / period
    return cast(level - first * cos(angles) + second * cos(2 * angles), dtype)
