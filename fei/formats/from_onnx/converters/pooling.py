"""Pooling. Attributes that fei's layers lack are handled by explicit padding, followed by an unpadded window."""

import math

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_onnx.converters.convolution import Pads, fixed, padding, unpadded, window_of
from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import FLOAT32, INT64, agree
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import lengths, product
from fei.ops.math.logic import where
from fei.ops.math.statistics import norm
from fei.ops.nn.pooling import AvgPool, MaxPool, MaxPoolGather, ReduceWindowMax, ReduceWindowSum
from fei.ops.nn.window import Window
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.padding import pad


def _geometry(node: NodeDef, x: Symbol) -> tuple[Window, Pads, Pads]:
    """The window, the node's padding, and that padding extended to fit the last window in ceil mode."""
    window = window_of(node, node.get("kernel_shape"))
    pads = padding(node, window, x)
    if not _rounds_up(node):
        return window, pads, pads
    axes = zip(window.pads, window.strides, window.spans, strict=True)
    # A window that would start in the padding at the end is left out.
    return window, pads, [(a, min(b + stride - 1, max(span, b) - 1)) for (a, b), stride, span in axes]


def _rounds_up(node: NodeDef) -> bool:
    return bool(node.get("ceil_mode")) and not node.get("auto_pad", "").startswith("SAME")


def _layer_pads(window: Window, pads: Pads) -> tuple[tuple[int, int], ...] | None:
    """The padding, if fei's pooling layers can take this window."""
    numbers = fixed(pads)
    fits = numbers and all(max(pair) < size for pair, size in zip(numbers, window.kernel, strict=True))
    return numbers if fits and set(window.dilations) == {1} else None


def _padded(x: Symbol, pads: Pads, fill: float = 0) -> Symbol:
    return pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)


@converts("MaxPool")
def _max_pool(node: NodeDef, x: Symbol) -> Symbol | tuple[Symbol, ...]:
    window, pads, reach = _geometry(node, x)
    floats = x if x.dtype.kind == "f" else cast(x, FLOAT32)
    if len(node.outputs) == 1 and (numbers := _layer_pads(window, pads)):
        return cast(MaxPool(window.kernel, window.strides, numbers, _rounds_up(node))(floats), x.dtype)
    padded, window = _padded(floats, reach, -math.inf), unpadded(window)
    y = cast(ReduceWindowMax(window)(padded), x.dtype)
    if len(node.outputs) == 1:
        return y
    # The index is assembled from per-axis coordinates, which are small enough to be exact as floats.
    batch, channels, *image = lengths(x)
    indices = reshape(Iota()(batch * channels), [batch, channels, *[1] * len(image)]) * product(image)
    for i, size in enumerate(lengths(padded)[2:]):
        places = reshape(cast(Iota()(size) - reach[i][0], floats.dtype), [size, *[1] * (len(image) - 1 - i)])
        coordinate = MaxPoolGather(window)(stop_gradient(padded), broadcast_to(places, lengths(padded)))
        indices += cast(coordinate, INT64) * product(image[:i] if node.get("storage_order") else image[i + 1 :])
    return y, indices


@converts("AveragePool")
def _average_pool(node: NodeDef, x: Symbol) -> Symbol:
    window, pads, reach = _geometry(node, x)
    counts_pads = bool(node.get("count_include_pad"))
    if numbers := _layer_pads(window, pads):
        return AvgPool(window.kernel, window.strides, numbers, _rounds_up(node), counts_pads)(x)
    counted = broadcast_to(cast(1, x.dtype), [1, 1, *lengths(x)[2:]])
    counted = _padded(counted, pads, int(counts_pads))
    counted = _padded(counted, [(0, far[1] - near[1]) for near, far in zip(pads, reach, strict=True)])
    total, count = (ReduceWindowSum(unpadded(window))(image) for image in (_padded(x, reach), counted))
    return total / where(count > 0, count, 1)


@converts("LpPool")
def _lp_pool(node: NodeDef, x: Symbol) -> Symbol:
    (window, _, reach), p = _geometry(node, x), node.get("p", 2)
    if p < 1:
        raise Unconverted(f"p={p}")
    total = ReduceWindowSum(unpadded(window))(_padded(abs(x) ** p, reach))
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / p))  # the root has no finite slope at 0


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: NodeDef, x: Symbol) -> Symbol:
    batch, channels, *image = lengths(x)
    if node.op_type == "GlobalLpPool":
        y = norm(reshape(x, [batch, channels, product(image)]), ord=node.get("p", 2), axis=2)
    else:
        y = sym.global_max_pool(x) if node.op_type == "GlobalMaxPool" else sym.global_avg_pool(x)
    return reshape(y, [batch, channels, *[1] * len(image)])


@converts("MaxUnpool")
def _max_unpool(node: NodeDef, x: Symbol, indices: Symbol, wanted: Symbol | None = None) -> Symbol:
    window = window_of(node, node.get("kernel_shape"))
    axes = zip(lengths(x)[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = [*lengths(x)[:2], *((size - 1) * stride + kernel - sum(pads) for size, stride, kernel, pads in axes)]
    shape = shape if wanted is None else lengths_in(wanted)
    if not agree(indices.shape, x.shape) or len(shape) != x.ndim:
        raise ShapeError("its indices need the shape of its input, and its output_shape the same rank")
    count = product(lengths(x))
    zeros = broadcast_to(cast(0, x.dtype), [product(shape)])
    return reshape(zeros.at[reshape(indices, [count])].set(reshape(x, [count])), shape)
