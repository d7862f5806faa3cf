"""Gathers, and the other operators that read a tensor at indices."""

import numpy as np

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.arithmetic import cast_back
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.converters.shape_tensors import elements, is_symbolic, lengths_in, vector
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.host_values import constant_value
from fei.graph.tracer import tracer
from fei.graph.types import INT64, Array, is_static, one_axis, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import BroadcastTo, along, filled_like, reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math.logic import where
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherElements, checked_ids, flat_or_axis, gather_rows, take, take_along_axis
from fei.ops.tensor.manipulation import expand_dims
from fei.ops.tensor.slicing import slice_axis


def wrapped_ids(ids: Symbol, count: DimSize) -> Symbol:
    """Bounds-checked indices with negative values wrapped, also in an export, which has no checks."""
    ids = checked_ids(ids, count, wrap=True)
    return ids if tracer().checked else where(ids < 0, ids + count, ids)


def merged_ids(indices: Symbol, sizes: list[DimSize]) -> Symbol:
    """Flatten the coordinates on the last axis of `indices` to one index, as `np.ravel_multi_index` does."""
    merged = filled_like(cast(indices, INT64).sum(-1), 0) if not sizes else lift(0)
    for i, size in enumerate(sizes):
        merged = merged * size + wrapped_ids(indices[..., i], size)
    return merged


def coordinate_count(x: Symbol, indices: Symbol, batch: int = 0) -> int:
    """How many axes of x each row of `indices` has coordinates for."""
    if indices.ndim <= batch or (count := static_shape(indices.shape[-1:])[0]) > x.ndim - batch:
        raise ShapeError("the last axis of its indices must hold at most one coordinate for each axis of the data")
    return count


@converts("Gather")
def _gather(node: NodeDef, x: Symbol, indices: Symbol) -> Symbol:
    axis = one_axis(node.get("axis", 0), x.ndim)
    if is_symbolic(x) and constant_value(indices) is not None and indices.ndim < 2:
        items = elements(x)
        picked = [items[i] for i in np.ravel(_value(checked_ids(indices, len(items), wrap=True), "indices"))]
        return cast(vector(picked), x.dtype) if indices.ndim else picked[0]
    return take(x, indices, axis)


@converts("GatherElements")
def _gather_elements(node: NodeDef, x: Symbol, indices: Symbol) -> Symbol:
    axis = one_axis(node.get("axis", 0), x.ndim)
    require_within(x, indices, axis)
    for other in range(x.ndim):
        x = x if other == axis else slice_axis(x, other, 0, length(indices, other))
    ids = checked_ids(indices, length(x, axis), wrap=True)
    return filled_like(cast(ids, x.dtype), 0) if 0 in ids.shape else GatherElements(axis)(x, ids)


def require_within(x: Symbol, indices: Symbol, axis: int) -> None:
    """Check that `indices` has the rank of x and is no larger on any axis but `axis`. It does not broadcast."""
    pairs = [pair for other, pair in enumerate(zip(indices.shape, x.shape, strict=False)) if other != axis]
    if indices.ndim != x.ndim or any(isinstance(a, int) and isinstance(b, int) and a > b for a, b in pairs):
        raise ShapeError(f"its indices need the data's axes, and may be longer only on axis {axis}")


@converts("GatherND")
def _gather_nd(node: NodeDef, x: Symbol, indices: Symbol) -> Symbol:
    batch, shape = node.get("batch_dims", 0), lengths(x)
    end = batch + coordinate_count(x, indices, batch)
    ids = merged_ids(indices, shape[batch:end])
    if batch:
        offsets = Iota()(product(shape[:batch])) * product(shape[batch:end])
        ids = ids + reshape(offsets, [*shape[:batch], *[1] * (ids.ndim - batch)])
    return gather_rows(reshape(x, [product(shape[:end]), *shape[end:]]), ids, 0)


@converts("OneHot")
def _one_hot(node: NodeDef, indices: Symbol, depth: Symbol, values: Symbol) -> Symbol:
    axis, (count,) = one_axis(node.get("axis", -1), indices.ndim + 1), lengths_in(depth)
    ids = expand_dims(cast(indices, INT64), axis)
    if node.opset >= 11:
        ids = where(ids < 0, ids + count, ids)
    return cast_back(where(ids == along(Iota()(count), axis, ids.ndim), values[1], values[0]), values)


@converts("ReverseSequence")
def _reverse_sequence(node: NodeDef, x: Symbol, counts: Symbol) -> Symbol:
    time = one_axis(node.get("time_axis", 0), x.ndim)
    steps = along(Iota()(length(x, time)), time, x.ndim)
    ends = along(counts, one_axis(node.get("batch_axis", 1), x.ndim), x.ndim)
    sources = where(steps < ends, ends - 1 - steps, steps)
    return take_along_axis(x, reshape(sources, [*[1] * (x.ndim - sources.ndim), *lengths(sources)]), time)


def _value(x: Symbol, what: str) -> Array:
    if isinstance(x.node.op, BroadcastTo) and is_static(x.shape):
        return np.broadcast_to(_value(x.node.inputs[0], what), static_shape(x.shape))
    if (value := constant_value(x)) is None:
        raise ShapeError(f"its {what} must follow from constants and shapes, since it decides the result's shape")
    return value


@converts("Compress")
def _compress(node: NodeDef, x: Symbol, condition: Symbol) -> Symbol:
    x, axis = flat_or_axis(x, node.get("axis"))
    return take(x, np.flatnonzero(_value(condition, "condition")), axis)


@converts("NonZero")
def _non_zero(node: NodeDef, x: Symbol) -> Symbol:
    if x.ndim == 1 and isinstance(x.node.op, BroadcastTo) and _value(x.node.inputs[0], "input").all():
        return expand_dims(Iota()(length(x, 0)), 0)  # how a range was written before opset 11
    return lift(np.argwhere(_value(x, "input")).T)
