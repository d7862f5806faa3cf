"""Pillow's resizing of 8-bit images, as ONNX nodes.

Pillow resamples one axis at a time with 22-bit weights, and rounds to 8 bits after each. ONNX Runtime's Resize does
the same for two of the filters, but breaks some ties the other way. The other filters, and small results, in which
each pixel counts for more, multiply by Pillow's own weights, which is exact but slower.
"""

import functools
from collections.abc import Callable

import numpy as np

from fei.graph.onnx.emitter import Emitter
from fei.graph.types import INT64

UINT8, FLOAT64 = np.dtype(np.uint8), np.dtype(np.float64)
_RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_SMALL = 64  # pixels on a side
_ONE = 1 << 22  # in Pillow's fixed-point weights

Op = Callable[..., str]


def resize(onnx: Emitter, x: str, sides: str, interpolation: str, usual_side: int) -> str:
    """Resize uint8 (N, height, width, channels) to `sides`, a vector (height, width) of about `usual_side`."""
    from onnx import TensorProto, helper

    old = onnx.node("Shape", x, start=1, end=3)
    height, width = (onnx.node("Gather", onnx.node("Sub", old, sides), np.array(axis)) for axis in (0, 1))
    # Pillow resamples the vertical axis first if it shrinks, and by over twice as much as the horizontal one.
    is_vertical_first = onnx.node("Greater", height, onnx.node("Max", onnx.node("Add", width, width), np.array(0)))

    if interpolation in _RESIZE_MODES and usual_side > _SMALL:
        settings = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5, "mode": _RESIZE_MODES[interpolation]}
        first = onnx.node("Where", onnx.node("And", is_vertical_first, np.array([True, False])), sides, old)
        for target in (first, sides):  # Resize itself starts with the horizontal axis
            shape = onnx.node("Concat", onnx.node("Shape", x, end=1), target, onnx.node("Shape", x, start=3), axis=0)
            x = onnx.node("Resize", x, "", "", shape, **settings)
        return x

    def lengths(axis: int) -> list[str]:
        return [onnx.node("Cast", onnx.node("Gather", both, np.array(axis - 1)), to=FLOAT64) for both in (old, sides)]

    if interpolation == "nearest":
        for axis in (1, 2):
            x = onnx.node("Gather", x, _nearest(onnx, *lengths(axis)), axis=axis)
        return x
    weights = {axis: _weights(onnx, interpolation, *lengths(axis)) for axis in (1, 2)}
    branches = {}
    for name, axes in {"then_branch": (1, 2), "else_branch": (2, 1)}.items():
        start = len(onnx.nodes)
        y = functools.reduce(lambda y, axis: _resample(onnx, y, axis, weights[axis]), axes, x)
        result = helper.make_tensor_value_info(y, TensorProto.UINT8, [None] * 4)
        branches[name], onnx.nodes[start:] = helper.make_graph(onnx.nodes[start:], name, [], [result]), []
    return onnx.node("If", is_vertical_first, **branches)


def _op(onnx: Emitter, kind: str, *inputs: str | float) -> str:
    """A node whose constants are float64."""
    return onnx.node(kind, *(x if isinstance(x, str) else np.array(x, FLOAT64) for x in inputs))


def _nearest(onnx: Emitter, old: str, new: str) -> str:
    """The source of each new pixel. Pillow adds up the steps between them, and that sum's rounding decides ties."""
    op = functools.partial(_op, onnx)
    steps = op("Mul", op("Min", op("Add", op("Range", 0, new, 1), 0.5), 1), op("Div", old, new))
    return onnx.node("Cast", onnx.node("CumSum", steps, np.array(0)), to=INT64)


def _weights(onnx: Emitter, interpolation: str, old: str, new: str) -> str:
    """The fixed-point weights (old, new), as whole numbers in float64."""
    op, (radius, window) = functools.partial(_op, onnx), _FILTERS[interpolation]
    scale = op("Div", old, new)
    centres, stretch = op("Mul", op("Add", op("Range", 0, new, 1), 0.5), scale), op("Max", scale, 1)
    sources = onnx.node("Unsqueeze", op("Range", 0, old, 1), [1])
    distance = op("Mul", op("Add", op("Sub", sources, centres), 0.5), op("Div", 1, stretch))
    first, end = (op("Floor", op("Add", op(side, centres, op("Mul", stretch, radius)), 0.5)) for side in ("Sub", "Add"))
    is_near = op("And", op("GreaterOrEqual", sources, first), op("Less", sources, end))
    is_inside = op("And", op("Greater", distance, -radius), op("LessOrEqual", distance, radius))
    weights = op("Mul", onnx.node("Cast", op("And", is_near, is_inside), to=FLOAT64), window(op, op("Abs", distance)))
    weights = op("Mul", op("Div", weights, onnx.node("ReduceSum", weights, [0])), _ONE)
    return op("Mul", op("Sign", weights), op("Floor", op("Add", op("Abs", weights), 0.5)))


def _resample(onnx: Emitter, x: str, axis: int, weights: str) -> str:
    """Multiply one axis by the weights, a byte of them at a time, so that the large image stays uint8."""
    op, swap = functools.partial(_op, onnx), [0, 3, 2, 1] if axis == 1 else [0, 1, 3, 2]
    rows, total = onnx.node("Transpose", x, perm=swap), onnx.name(np.array(_ONE / 2))
    for place, zero in ((1 << 16, 128), (1 << 8, 0), (1, 0)):  # the highest byte holds the sign
        digits = op("Floor", op("Div", weights, place))
        weights = op("Sub", weights, op("Mul", digits, place))
        stored = onnx.node("Cast", op("Add", digits, zero), to=UINT8)
        product = onnx.node("MatMulInteger", rows, stored, "", np.array(zero, UINT8))
        total = op("Add", total, op("Mul", onnx.node("Cast", product, to=FLOAT64), place))
    pixels = op("Clip", op("Floor", op("Div", total, _ONE)), 0, 255)
    return onnx.node("Transpose", onnx.node("Cast", pixels, to=UINT8), perm=swap)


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
