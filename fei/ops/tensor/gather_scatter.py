"""Looking things up by id: `take`, one-hot rows and the embedding layer."""

from typing import Any

import numpy as np

from fei.errors import BadInput, ShapeNotAgree
from fei.graph.core import ConstantOp, Op, Operand, Role, Slot, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim
from fei.graph.tracer import tracer
from fei.graph.types import INT64, Array, TensorType, broadcast_shapes, one_axis
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import Rearrangement, broadcast_to, filled_like, reshape
from fei.ops.base.size import DimSize, dim_of, length, lengths, product
from fei.ops.math.logic import where

INDICES = Slot("indices", Role.INDEX)


class GatherRows(Rearrangement):
    """The slices of x at `ids` along an axis. The axes of `ids` take that axis's place."""

    axis: int

    def infer(self, x: Symbol, ids: Symbol) -> TensorType:
        return TensorType((*x.shape[: self.axis], *ids.shape, *x.shape[self.axis + 1 :]), x.dtype)

    def evaluate(self, x: Array, ids: Array) -> Any:
        return None if ids.dtype == object else x.take(ids, self.axis)

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol) -> str:
        return onnx.node("Gather", x, ids, axis=self.axis)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, ids: Symbol) -> Symbol:
        return ScatterRows(self.axis)(head, ids, length(x, self.axis))


class ScatterRows(Op):
    """`count` slices of zeros along an axis, with each slice of `values` added to the one at its id."""

    axis: int

    def infer(self, values: Symbol, ids: Symbol, count: Symbol) -> TensorType:
        before, after = values.shape[: self.axis], values.shape[self.axis + ids.ndim :]
        return TensorType((*before, dim_of(count), *after), values.dtype)

    def emit(self, onnx: Emitter, values: Symbol, ids: Symbol, count: Symbol) -> str:
        end = self.axis + ids.ndim
        rows = onnx.node("Reshape", values, _shape_with(onnx, values, self.axis, end, onnx.count(ids)))
        column = onnx.node("Reshape", ids, [-1] + [1] * (values.ndim - end))
        places = onnx.node("Expand", column, onnx.node("Shape", rows))
        return _scatter_add(onnx, _shape_with(onnx, values, self.axis, end, count), places, rows, self.axis, values)

    def gradient(self, head: Symbol, y: Symbol, values: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        return GatherRows(self.axis)(head, ids)


class GatherElements(Rearrangement):
    """The element of x at each id along an axis. On the other axes, x and `ids` have the same lengths."""

    axis: int

    def infer(self, x: Symbol, ids: Symbol) -> TensorType:
        return TensorType(ids.shape, x.dtype)

    def evaluate(self, x: Array, ids: Array) -> Any:
        return None if ids.dtype == object else np.take_along_axis(x, ids, self.axis)

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol) -> str:
        return onnx.node("GatherElements", x, ids, axis=self.axis)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, ids: Symbol) -> Symbol:
        return ScatterElements(self.axis)(head, ids, length(x, self.axis))


class ScatterElements(Op):
    """Zeros, `count` long on an axis, with each element of `values` added at its id."""

    axis: int

    def infer(self, values: Symbol, ids: Symbol, count: Symbol) -> TensorType:
        return TensorType((*values.shape[: self.axis], dim_of(count), *values.shape[self.axis + 1 :]), values.dtype)

    def emit(self, onnx: Emitter, values: Symbol, ids: Symbol, count: Symbol) -> str:
        shape = _shape_with(onnx, values, self.axis, self.axis + 1, count)
        return _scatter_add(onnx, shape, ids, values, self.axis, values)

    def gradient(self, head: Symbol, y: Symbol, values: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        return GatherElements(self.axis)(head, ids)


class LastUse(Op):
    """For each id below `count`, its last position in the vector `ids`, or -1 if it is not there."""

    def infer(self, ids: Symbol, count: Symbol) -> TensorType:
        return TensorType((dim_of(count),), INT64)

    def evaluate(self, ids: Array, count: Array) -> Array:
        last = np.full(int(count), -1)
        np.maximum.at(last, ids, np.arange(len(ids)))
        return last

    def emit(self, onnx: Emitter, ids: Symbol, count: Symbol) -> str:
        # A scatter that overwrites may do so in any order, but the largest position is always the last.
        positions = onnx.node("Range", np.array(0), onnx.node("Size", ids), np.array(1))
        return onnx.node("ScatterElements", onnx.node("Expand", np.array(-1), [count]), ids, positions, reduction="max")


def _shape_with(onnx: Emitter, x: Symbol, start: int, end: int, count: Symbol | str | int) -> str:
    """The shape of x, with one length in place of the axes from `start` to `end`."""
    shape = onnx.lengths(x)
    return onnx.name([*shape[:start], count, *shape[end:]])


def _scatter_add(onnx: Emitter, shape: str, ids: Symbol | str, values: Symbol | str, axis: int, like: Symbol) -> str:
    # Not ScatterND, which loses updates to a repeated id when it runs on several threads.
    zeros = onnx.node("Expand", np.zeros((), like.dtype), shape)
    return onnx.node("ScatterElements", zeros, ids, values, axis=axis, reduction="add")


def checked_ids(ids: Symbol, count: DimSize, *, wrap: bool) -> Symbol:
    """For rules: ids as int64 from 0 to count - 1. With `wrap`, negative ones count from the end.

    A bad id fails the run, and stands in as 0 until then. An export has no checks, and leaves wrapping to ONNX.
    """
    whole_ids = cast(stop_gradient(ids) if ids.dtype.kind == "f" else ids, INT64)
    if not isinstance(count, int) or 0 in ids.shape:
        return whole_ids
    low = -count if wrap else 0
    message = f"the {'index' if wrap else 'id'} {{}} is not a whole number from {low} to {count - 1}"
    if count == 0:
        raise ShapeNotAgree("nothing can be taken from an empty axis")
    if isinstance(ids.node.op, ConstantOp):
        values = ids.node.op.value
        bad = ~((values >= low) & (values < count) & (np.floor(values) == values))
        if bad.any():
            raise BadInput(message.format(values[bad][0]))
        return tracer().constant(np.asarray(values.astype(INT64) % count))
    if not tracer().checked:
        return whole_ids
    good = (whole_ids >= low) & (whole_ids < count)
    if ids.dtype.kind == "f":
        good = good & (cast(whole_ids, ids.dtype) == ids)
    tracer().check(~good, ids, message)
    return where(good, whole_ids % count if wrap else whole_ids, 0)


def gather_rows(x: Symbol, ids: Symbol, axis: int) -> Symbol:
    """For rules: the slices of x at ids that are known to be in range."""
    if 0 in ids.shape or 0 in x.shape:
        shape = lengths(x)
        return broadcast_to(cast(0, x.dtype), [*shape[:axis], *lengths(ids), *shape[axis + 1 :]])
    return GatherRows(axis)(x, ids)


def flat_or_axis(x: Symbol, axis: int | None) -> tuple[Symbol, int]:
    """For rules: NumPy's `axis=None`, which works on x as one vector."""
    return (reshape(x, [product(lengths(x))]), 0) if axis is None else (x, one_axis(axis, x.ndim))


class Take(Op, kind="take"):
    axis: int | None = None
    slots = (None, INDICES)
    rearranges = True

    def expand(self, x: Symbol, indices: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        return gather_rows(x, checked_ids(indices, length(x, axis), wrap=True), axis)


class TakeAlongAxis(Op, kind="take_along_axis"):
    axis: int | None = -1
    slots = (None, INDICES)
    rearranges = True

    def expand(self, x: Symbol, indices: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        if indices.ndim != x.ndim:
            raise ShapeNotAgree(f"the indices need {x.ndim} axes, as many as what they index")
        broadcast_shapes(*((*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in (x, indices)))
        ids = checked_ids(indices, length(x, axis), wrap=True)
        shape = [length(ids if _yields(x.shape[i], ids.shape[i]) else x, i) for i in range(x.ndim)]
        x, ids = (broadcast_to(each, [*shape[:axis], length(each, axis), *shape[axis + 1 :]]) for each in (x, ids))
        return filled_like(cast(ids, x.dtype), 0) if 0 in ids.shape else GatherElements(axis)(x, ids)


def _yields(dim: Dim, other: Dim) -> bool:
    return dim == 1 or (other != 1 and isinstance(other, int))


@function
def take(x: Operand, indices: Operand, axis: int | None = None, *, name: str | None = None) -> Symbol:
    """The slices of x at `indices` along an axis, or its elements in flat order. Negative ones count from the end."""
    return Take(None if axis is None else check_int(axis, "axis"))(x, indices, name=name)


@function
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1, *, name: str | None = None) -> Symbol:
    """The element of x at each index along an axis. `indices` has as many axes as x, and the others broadcast."""
    return TakeAlongAxis(None if axis is None else check_int(axis, "axis"))(x, indices, name=name)
