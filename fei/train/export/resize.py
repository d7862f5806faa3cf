"""Pillow's resizing of 8-bit images, as ONNX nodes.

Pillow resamples one axis at a time with 22-bit weights, and rounds to 8 bits after each. These nodes do the same
arithmetic, and give the same pixels. ONNX's Resize lacks three of the filters, and rounds enough pixels the other way
to move a tuned model's probabilities by several thousandths.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from fei.graph.onnx.emitter import Emitter
from fei.graph.types import INT64

UINT8, FLOAT64 = np.dtype(np.uint8), np.dtype(np.float64)
_ONE = 1 << 22  # in Pillow's fixed-point weights
_PLACES = np.array([[65536.0, 256, 1, -65536]])

Op = Callable[..., str]


def resize(onnx: Emitter, x: str, sides: str, interpolation: str, start: str, size: Sequence[int]) -> str:
    """The crop `size` at `start` of uint8 (N, height, width, channels), once resized to `sides`.

    `sides` is an int64 vector and `start` a float64 one, each for the height and the width. Only the crop is computed.
    """
    from onnx import TensorProto, helper

    def along(axis: int, vector: str) -> str:
        return onnx.node("Gather", onnx.node("Cast", vector, to=FLOAT64), np.array(axis - 1))

    op, old = functools.partial(_op, onnx), onnx.node("Shape", x, start=1, end=3)
    kept = {axis: op("Add", along(axis, start), onnx.name(np.arange(float(size[axis - 1])))) for axis in (1, 2)}
    if interpolation == "nearest":
        for axis in (1, 2):
            sources = _nearest(onnx, along(axis, old), along(axis, sides))
            x = onnx.node("Gather", x, onnx.node("Gather", sources, onnx.node("Cast", kept[axis], to=INT64)), axis=axis)
        return x

    taps = {axis: _taps(onnx, interpolation, along(axis, old), along(axis, sides), kept[axis]) for axis in (1, 2)}
    branches = {}
    for name, axes in {"then_branch": (1, 2), "else_branch": (2, 1)}.items():
        first = len(onnx.nodes)
        y = functools.reduce(lambda y, axis: _resample(onnx, y, axis, *taps[axis]), axes, x)
        result = helper.make_tensor_value_info(y, TensorProto.UINT8, [None] * 4)
        branches[name], onnx.nodes[first:] = helper.make_graph(onnx.nodes[first:], name, [], [result]), []
    # Pillow resamples the vertical axis first if it shrinks, and by over twice as much as the horizontal one.
    height, width = (along(axis, op("Sub", old, sides)) for axis in (1, 2))
    return onnx.node("If", op("Greater", height, op("Max", op("Mul", width, 2), 0)), **branches)


def _op(onnx: Emitter, kind: str, *inputs: str | float) -> str:
    """A node whose constants are float64."""
    return onnx.node(kind, *(x if isinstance(x, str) else np.array(x, FLOAT64) for x in inputs))


def _nearest(onnx: Emitter, old: str, new: str) -> str:
    """The source of each new pixel. Pillow adds up the steps between them, and that sum's rounding decides ties."""
    op = functools.partial(_op, onnx)
    steps = op("Mul", op("Min", op("Add", op("Range", 0, new, 1), 0.5), 1), op("Div", old, new))
    return onnx.node("Cast", onnx.node("CumSum", steps, np.array(0)), to=INT64)


def _taps(onnx: Emitter, interpolation: str, old: str, new: str, kept: str) -> tuple[str, str]:
    """The old pixels that each kept one reads (kept, taps), and the bytes of their weights (kept, 4, taps)."""
    op, (radius, window) = functools.partial(_op, onnx), _FILTERS[interpolation]
    scale = op("Div", old, new)
    centres, stretch = onnx.node("Unsqueeze", op("Mul", op("Add", kept, 0.5), scale), [1]), op("Max", scale, 1)
    reach = op("Mul", stretch, radius)
    first, end = (op("Floor", op("Add", op(side, centres, reach), 0.5)) for side in ("Sub", "Add"))
    first, end = op("Max", first, 0), op("Min", end, old)
    sources = op("Add", first, op("Range", 0, onnx.node("ReduceMax", op("Sub", end, first), keepdims=0), 1))
    distance = op("Mul", op("Add", op("Sub", sources, centres), 0.5), op("Div", 1, stretch))
    is_inside = op("And", op("Greater", distance, -radius), op("LessOrEqual", distance, radius))
    is_read = onnx.node("Cast", op("And", is_inside, op("Less", sources, end)), to=FLOAT64)
    weights = op("Mul", is_read, window(op, op("Abs", distance)))
    weights = op("Mul", op("Div", weights, onnx.node("ReduceSum", weights, [1])), _ONE)
    weights = op("Mul", op("Sign", weights), op("Floor", op("Add", op("Abs", weights), 0.5)))

    # An offset makes the weights positive. The fourth row is that offset's own highest byte, which cancels it.
    shifted = op("Mul", onnx.node("Unsqueeze", weights, [1]), onnx.name(np.array([[1.0], [1], [1], [0]])))
    shifted = op("Floor", op("Div", op("Add", shifted, 2 * _ONE), onnx.name(abs(_PLACES).T)))
    digits = onnx.node("Cast", onnx.node("Mod", shifted, np.array(256.0), fmod=1), to=UINT8)
    return onnx.node("Cast", op("Min", sources, op("Sub", old, 1)), to=INT64), digits


def _resample(onnx: Emitter, x: str, axis: int, sources: str, digits: str) -> str:
    """The weighted sums along one axis. Multiplying by a byte of the weights at a time keeps the large image uint8."""
    op = functools.partial(_op, onnx)
    x = x if axis == 1 else onnx.node("Transpose", x, perm=[0, 2, 3, 1])
    rest = onnx.node("Shape", x, start=2)
    lines = onnx.node("Reshape", x, onnx.node("Concat", [0, 0], onnx.node("ReduceProd", rest), axis=0))
    sums = onnx.node("MatMulInteger", digits, onnx.node("Gather", lines, sources, axis=1))
    total = op("MatMul", onnx.name(_PLACES / _ONE), onnx.node("Cast", sums, to=FLOAT64))
    y = onnx.node("Cast", op("Floor", op("Clip", op("Add", total, 0.5), 0, 255)), to=UINT8)
    y = onnx.node("Reshape", y, onnx.node("Concat", [0, 0], rest, axis=0))
    return y if axis == 1 else onnx.node("Transpose", y, perm=[0, 3, 1, 2])


def _sinc(op: Op, x: str) -> str:
    angle = op("Mul", op("Max", x, 1e-30), np.pi)
    return op("Div", op("Sin", angle), angle)


def _bicubic(op: Op, x: str) -> str:
    """Keys' cubic with a = -0.5. Its outer piece is zero at 1, and so is its inner piece."""
    near, far = op("Min", x, 1), op("Max", x, 1)
    inner = op("Add", op("Mul", op("Mul", op("Sub", op("Mul", near, 1.5), 2.5), near), near), 1)
    outer = op("Sub", op("Mul", op("Add", op("Mul", op("Sub", far, 5), far), 8), far), 4)
    return op("Add", inner, op("Mul", outer, -0.5))


def _hamming(op: Op, x: str) -> str:
    cosine = op("Sin", op("Mul", op("Add", x, 0.5), np.pi))
    return op("Mul", _sinc(op, x), op("Add", op("Mul", cosine, float(np.float32(0.46))), float(np.float32(0.54))))


# Each filter's radius, and its weight at a distance within that.
_FILTERS: dict[str, tuple[float, Callable[[Op, str], str]]] = {
    "box": (0.5, lambda op, x: op("Identity", 1)),
    "bilinear": (1, lambda op, x: op("Sub", 1, x)),
    "hamming": (1, _hamming),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda op, x: op("Mul", _sinc(op, x), _sinc(op, op("Div", x, 3)))),
}
