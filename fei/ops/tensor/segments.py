"""Reductions over the rows that share an id."""

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import INT64, TensorType, agree
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import along, broadcast_to, filled_like, reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math.arithmetic import maximum
from fei.ops.math.logic import isnan, where
from fei.ops.tensor.gather_scatter import INDICES, GatherRows, ScatterRows, checked_ids


class CombineRows(Op):
    """Scatters the rows of `updates` into the matrix x at `ids`, reducing with "mul", "max" or "min"."""

    reduction: str

    def infer(self, x: Symbol, ids: Symbol, updates: Symbol) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol, updates: Symbol) -> str:
        places = onnx.node("Expand", onnx.node("Unsqueeze", ids, [1]), onnx.node("Shape", updates))
        return onnx.node("ScatterElements", x, places, updates, axis=0, reduction=self.reduction)

    def gradient(self, dy: Symbol, y: Symbol, x: Symbol, ids: Symbol, updates: Symbol) -> list[Symbol | None]:
        def at_ids(rows: Symbol) -> Symbol:
            return GatherRows(0)(rows, ids)

        def count(in_x: Symbol, in_updates: Symbol) -> Symbol:
            return cast(in_x, x.dtype) + ScatterRows(0)(cast(in_updates, x.dtype), ids, length(x, 0))

        if self.reduction != "mul":
            old, given = x == y, updates == at_ids(y)
            share = dy / count(old, given)
            return [where(old, share, 0), None, where(given, at_ids(share), 0)]
        # Each factor gets the product of the others. Zeros cannot be divided out, so they are counted.
        old, given = where(x == 0, 1, x), where(updates == 0, 1, updates)
        zeros, scaled = count(x == 0, updates == 0), dy * self(old, ids, given)
        dupdates = where(at_ids(zeros) == (updates == 0), at_ids(scaled) / given, 0)
        return [where(zeros == (x == 0), scaled / old, 0), None, dupdates]


class SegmentReduction(Op):
    """Base class of segment reductions. The inputs are the rows, their ids and the number of segments."""

    slots = (None, INDICES)
    operands, promoted = "number", slice(1)

    def expand(self, x: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        if not x.ndim or not agree(ids.shape, x.shape[:1]):
            raise ShapeError("it needs one id for each row")
        if count.ndim or count.dtype != INT64 or count.value is None:
            raise ShapeError("the count must be a whole number or a size")
        size = int(count.value) if count.value.dtype == INT64 else count
        if isinstance(size, int) and size < 1:
            raise ShapeError(f"the count must be at least 1, not {size}")
        return self.reduce(x, checked_ids(ids, size, wrap=False), size)

    def reduce(self, x: Symbol, ids: Symbol, count: DimSize) -> Symbol:
        raise NotImplementedError


def _sum(x: Symbol, ids: Symbol, count: DimSize) -> Symbol:
    if 0 in x.shape:
        return broadcast_to(cast(0, x.dtype), [count, *lengths(x)[1:]])
    return ScatterRows(0)(x, ids, count)


class SegmentSum(SegmentReduction, kind="segment_sum"):
    def reduce(self, x: Symbol, ids: Symbol, count: DimSize) -> Symbol:
        return _sum(x, ids, count)


class SegmentMean(SegmentReduction, kind="segment_mean"):
    operands = "float"

    def reduce(self, x: Symbol, ids: Symbol, count: DimSize) -> Symbol:
        sizes = _sum(filled_like(ids, 1), ids, count)
        return _sum(x, ids, count) / along(cast(maximum(sizes, 1), x.dtype), 0, x.ndim)


class SegmentMax(SegmentReduction, kind="segment_max"):
    def reduce(self, x: Symbol, ids: Symbol, count: DimSize) -> Symbol:
        (rows, *rest), is_float = lengths(x), x.dtype.kind == "f"
        lowest = cast(-np.inf if is_float else np.iinfo(x.dtype).min, x.dtype)
        if 0 in x.shape:
            return broadcast_to(lowest, [count, *rest])
        start = broadcast_to(lowest, [count, product(rest)])
        y = reshape(CombineRows("max")(start, ids, reshape(x, [rows, product(rest)])), [count, *rest])
        # The runtime's maximum drops NaN.
        return where(_sum(cast(isnan(x), x.dtype), ids, count) > 0, np.nan, y) if is_float else y


@function
def segment_sum(x: Operand, ids: Operand, count: DimSize, *, name: str | None = None) -> Symbol:
    """The sum of the rows of x that have each id. An id that does not occur gives 0.

    Args:
        x: (rows, ...).
        ids: (rows,), in any order, each from 0 to `count` - 1.
        count: The number of segments, or a `size`.

    Returns:
        (count, ...).

    Example:
        >>> fei.evaluate(lambda x: sym.segment_sum(x, [2, 0, 2], 3))(np.array([1.0, 2.0, 4.0]))
        array([2., 0., 5.])
    """
    return SegmentSum()(x, ids, count, name=name)


@function
def segment_mean(x: Operand, ids: Operand, count: DimSize, *, name: str | None = None) -> Symbol:
    """The mean of the rows of x that have each id, as in `segment_sum`. An id that does not occur gives 0.

    Example:
        >>> fei.evaluate(lambda x: sym.segment_mean(x, [2, 0, 2], 3))(np.array([1.0, 2.0, 4.0]))
        array([2. , 0. , 2.5])
    """
    return SegmentMean()(x, ids, count, name=name)


@function
def segment_max(x: Operand, ids: Operand, count: DimSize, *, name: str | None = None) -> Symbol:
    """The maximum of the rows of x that have each id, as in `segment_sum`. An id that does not occur gives -inf.

    Example:
        >>> fei.evaluate(lambda x: sym.segment_max(x, [2, 0, 2], 3))(np.array([1.0, 2.0, 4.0]))
        array([  2., -inf,   4.])
    """
    return SegmentMax()(x, ids, count, name=name)
