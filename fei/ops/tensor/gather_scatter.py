"""Gather and scatter-add, which are each other's VJPs, and `take` and `take_along_axis`."""

import math
from typing import Any

import numpy as np

from fei.errors import BadInput, ShapeError
from fei.graph.core import ConstantOp, Op, Operand, Role, Slot, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim, is_known, nominal
from fei.graph.tracer import tracer
from fei.graph.types import INT64, Array, TensorType, broadcast_shapes, one_axis
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import Rearrangement, broadcast_to, filled_like, reshape
from fei.ops.base.size import DimSize, dim_of, length, lengths, product
from fei.ops.math.dequantize import Dequantize
from fei.ops.math.finite import Sparse
from fei.ops.math.logic import where

INDICES = Slot("indices", Role.INDEX)


class GatherRows(Rearrangement):
    """The slices of x at `ids` along an axis. The axes of `ids` replace that axis."""

    axis: int

    def infer(self, x: Symbol, ids: Symbol) -> TensorType:
        return TensorType((*x.shape[: self.axis], *ids.shape, *x.shape[self.axis + 1 :]), x.dtype)

    def evaluate(self, x: Array, ids: Array) -> Any:
        return None if ids.dtype == object else x.take(ids, self.axis)

    def simplify(self, x: Symbol, ids: Symbol) -> Symbol | None:
        if isinstance(op := x.node.op, Dequantize) and op.row_block == 1 and self.axis < x.ndim - 1:
            return op(*(self(part, ids) for part in x.node.inputs))  # widens only the rows that are taken
        return None

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol) -> str:
        return onnx.node("Gather", x, ids, axis=self.axis)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, ids: Symbol) -> Symbol:
        return ScatterRows(self.axis)(cotangent, ids, length(x, self.axis))


class ScatterRows(Sparse):
    """Scatter-add of slices: `count` slices of zeros along an axis, with each slice of `values` added at its id."""

    axis: int

    def infer(self, values: Symbol, ids: Symbol, count: Symbol) -> TensorType:
        before, after = values.shape[: self.axis], values.shape[self.axis + ids.ndim :]
        return TensorType((*before, dim_of(count), *after), values.dtype)

    def emit(self, onnx: Emitter, values: Symbol, ids: Symbol, count: Symbol) -> str:
        end = self.axis + ids.ndim
        rows = onnx.node("Reshape", values, _replace_axes(onnx, values, self.axis, end, onnx.count(ids)))
        column = onnx.node("Reshape", ids, [-1] + [1] * (values.ndim - end))
        indices = onnx.node("Expand", column, onnx.node("Shape", rows))
        return _scatter_add(onnx, _replace_axes(onnx, values, self.axis, end, count), indices, rows, self.axis, values)

    def gradient(self, cotangent: Symbol, y: Symbol, values: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        return GatherRows(self.axis)(cotangent, ids)

    def nonzero_part(self, y: Symbol) -> Symbol:
        ids = y.node.inputs[1]
        sizes = (y.shape[self.axis], *ids.shape)
        is_sparse = all(map(is_known, sizes)) and 0 < 4 * nominal(math.prod(sizes[1:])) < nominal(sizes[0])
        return GatherRows(self.axis)(y, ids) if is_sparse else y


class GatherElements(Rearrangement):
    """The element of x at each id along an axis. On the other axes, x and `ids` have the same sizes."""

    axis: int

    def infer(self, x: Symbol, ids: Symbol) -> TensorType:
        return TensorType(ids.shape, x.dtype)

    def evaluate(self, x: Array, ids: Array) -> Any:
        return None if ids.dtype == object else np.take_along_axis(x, ids, self.axis)

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol) -> str:
        return onnx.node("GatherElements", x, ids, axis=self.axis)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, ids: Symbol) -> Symbol:
        return ScatterElements(self.axis)(cotangent, ids, length(x, self.axis))


class ScatterElements(Op):
    """Scatter-add of elements: zeros of size `count` on an axis, with each of `values` added at its id."""

    axis: int

    def infer(self, values: Symbol, ids: Symbol, count: Symbol) -> TensorType:
        return TensorType((*values.shape[: self.axis], dim_of(count), *values.shape[self.axis + 1 :]), values.dtype)

    def emit(self, onnx: Emitter, values: Symbol, ids: Symbol, count: Symbol) -> str:
        shape = _replace_axes(onnx, values, self.axis, self.axis + 1, count)
        return _scatter_add(onnx, shape, ids, values, self.axis, values)

    def gradient(self, cotangent: Symbol, y: Symbol, values: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        return GatherElements(self.axis)(cotangent, ids)


class LastOccurrence(Op):
    """For each id below `count`, its last position in the vector `ids`, or -1 if it does not occur."""

    def infer(self, ids: Symbol, count: Symbol) -> TensorType:
        return TensorType((dim_of(count),), INT64)

    def evaluate(self, ids: Array, count: Array) -> Array:
        last = np.full(int(count), -1)
        np.maximum.at(last, ids, np.arange(len(ids)))
        return last

    def emit(self, onnx: Emitter, ids: Symbol, count: Symbol) -> str:
        # An overwriting scatter has no defined order, so take the maximum position.
        positions = onnx.node("Range", np.array(0), onnx.node("Size", ids), np.array(1))
        return onnx.node("ScatterElements", onnx.node("Expand", np.array(-1), [count]), ids, positions, reduction="max")


def _replace_axes(onnx: Emitter, x: Symbol, start: int, end: int, count: Symbol | str | int) -> str:
    """Emit the shape of x, with the axes from `start` to `end` replaced by one of size `count`."""
    shape = onnx.lengths(x)
    return onnx.name([*shape[:start], count, *shape[end:]])


def _scatter_add(onnx: Emitter, shape: str, ids: Symbol | str, values: Symbol | str, axis: int, like: Symbol) -> str:
    # Not ScatterND, which loses updates to a repeated id when it runs on several threads.
    zeros = onnx.node("Expand", np.zeros((), like.dtype), shape)
    return onnx.node("ScatterElements", zeros, ids, values, axis=axis, reduction="add")


def as_integers(x: Symbol) -> Symbol:
    """Ids or lengths as int64. No gradient is asked of them."""
    return cast(stop_gradient(x) if x.dtype.kind == "f" else x, INT64)


def is_integer_in(x: Symbol, start: DimSize, stop: DimSize) -> Symbol:
    """Where x is an integer in [start, stop)."""
    integers = as_integers(x)
    is_inside = (integers >= start) & (integers < stop)
    return is_inside & (cast(integers, x.dtype) == x) if x.dtype.kind == "f" else is_inside


def checked_ids(ids: Symbol, count: DimSize, *, wrap: bool) -> Symbol:
    """Bounds-check ids, and return them as int64 in [0, count). With `wrap`, negative ids count from the end.

    An invalid id fails the run, and is replaced by 0 until the error is raised. An export has no checks, and leaves
    the wrapping to ONNX.
    """
    int_ids = as_integers(ids)
    if not (isinstance(count, int) or (tracer().checked and is_known(dim_of(count)))) or 0 in ids.shape:
        return int_ids
    low = -count if wrap else 0
    message = f"the {'index' if wrap else 'id'} {{}} is not a whole number from {low} to {count - 1}"
    if isinstance(count, int) and count == 0:
        raise ShapeError("nothing can be taken from an empty axis")
    if isinstance(count, int) and isinstance(ids.node.op, ConstantOp):
        values = ids.node.op.value
        is_invalid = ~((values >= low) & (values < count) & (np.floor(values) == values))
        if is_invalid.any():
            raise BadInput(message.format(values[is_invalid][0]))
        return tracer().constant(np.asarray(values.astype(INT64) % count))
    if not tracer().checked:
        return int_ids
    is_valid = is_integer_in(ids, low, count)
    tracer().check(~is_valid, ids, message)
    return where(is_valid, int_ids % count if wrap else int_ids, 0)


def gather_rows(x: Symbol, ids: Symbol, axis: int) -> Symbol:
    """The slices of x at ids that are known to be in range."""
    if 0 in ids.shape or 0 in x.shape:
        shape = lengths(x)
        return broadcast_to(cast(0, x.dtype), [*shape[:axis], *lengths(ids), *shape[axis + 1 :]])
    return GatherRows(axis)(x, ids)


def flat_or_axis(x: Symbol, axis: int | None) -> tuple[Symbol, int]:
    """Resolve NumPy's `axis` argument: None flattens x and gives axis 0."""
    return (reshape(x, [product(lengths(x))]), 0) if axis is None else (x, one_axis(axis, x.ndim))


class Take(Rearrangement, kind="take"):
    axis: int | None = None
    slots = (None, INDICES)

    def expand(self, x: Symbol, indices: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        return gather_rows(x, checked_ids(indices, length(x, axis), wrap=True), axis)


class TakeAlongAxis(Rearrangement, kind="take_along_axis"):
    axis: int | None = -1
    slots = (None, INDICES)

    def expand(self, x: Symbol, indices: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        if indices.ndim != x.ndim:
            raise ShapeError(f"the indices need {x.ndim} axes, as many as what they index")
        broadcast_shapes(*((*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in (x, indices)))
        ids = checked_ids(indices, length(x, axis), wrap=True)
        shape = [length(ids if _broadcasts_to(x.shape[i], ids.shape[i]) else x, i) for i in range(x.ndim)]
        x, ids = (broadcast_to(part, [*shape[:axis], length(part, axis), *shape[axis + 1 :]]) for part in (x, ids))
        return filled_like(cast(ids, x.dtype), 0) if 0 in ids.shape else GatherElements(axis)(x, ids)


def _broadcasts_to(dim: Dim, other: Dim) -> bool:
    """Whether `other`, and not `dim`, should give the size of the broadcast result."""
    return dim == 1 or (other != 1 and isinstance(other, int))


@function
def take(x: Operand, indices: Operand, axis: int | None = None, *, name: str | None = None) -> Symbol:
    """The slices of x at `indices` along an axis, or elements of the flattened x. Negative indices wrap around."""
    return Take(None if axis is None else check_int(axis, "axis"))(x, indices, name=name)


@function
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1, *, name: str | None = None) -> Symbol:
    """The element of x at each index along an axis. `indices` has as many axes as x, and the others broadcast."""
    return TakeAlongAxis(None if axis is None else check_int(axis, "axis"))(x, indices, name=name)
