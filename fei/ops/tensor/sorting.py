"""`argmax`, `argmin`, `top_k`, `sort` and `argsort`, and stream compaction."""

from typing import Any, ClassVar

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import INT64, Array, TensorType, one_axis
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize
from fei.ops.math import reduction
from fei.ops.math.logic import isnan, where
from fei.ops.math.reduction import Reduction
from fei.ops.tensor.cumulative import cumsum
from fei.ops.tensor.gather_scatter import GatherElements, ScatterElements, flat_or_axis, take_along_axis


class OnnxArgReduce(Reduction):
    """ONNX's ArgMax or ArgMin along one axis."""

    largest: bool = True

    def infer(self, x: Symbol) -> TensorType:
        if x.shape[self.axes(x)[0]] == 0:
            raise ShapeError("an empty axis has no largest or smallest element")
        return super().infer(x)._replace(dtype=INT64)

    def evaluate(self, x: Array) -> Any:
        return (x.argmax if self.largest else x.argmin)(self.axes(x)[0], keepdims=self.keepdims)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("ArgMax" if self.largest else "ArgMin", x, axis=self.axes(x)[0], keepdims=int(self.keepdims))


class ArgReduce(Op):
    """Base class for `argmax` and `argmin`, with NumPy's handling of NaN and of `axis=None`."""

    axis: int | None = None
    keepdims: bool = False
    operands = "number"
    largest: ClassVar[bool]

    def expand(self, x: Symbol) -> Symbol:
        if self.axis is None:
            index = type(self)(0)(reshape(x, -1))
            return reshape(index, [1] * x.ndim) if self.keepdims else index
        index = OnnxArgReduce(self.axis, self.keepdims, self.largest)(x)
        if x.dtype.kind != "f":
            return index
        # NumPy returns the index of the first NaN, which ONNX Runtime ignores.
        first_nan = OnnxArgReduce(self.axis, self.keepdims)(cast(isnan(x), x.dtype))
        return where(reduction.any(isnan(x), self.axis, self.keepdims), first_nan, index)


class ArgMax(ArgReduce, kind="argmax"):
    largest = True


class ArgMin(ArgReduce, kind="argmin"):
    largest = False


class TopKIndices(Op):
    """The indices that ONNX's TopK gives."""

    k: int
    axis: int

    def infer(self, x: Symbol) -> TensorType:
        axis = one_axis(self.axis, x.ndim)
        if isinstance(count := x.shape[axis], int) and count < self.k:
            raise ShapeError(f"k is {self.k}, but axis {self.axis} has only {count} elements")
        return TensorType((*x.shape[:axis], self.k, *x.shape[axis + 1 :]), INT64)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node_with_outputs(2, "TopK", x, [self.k], axis=self.axis)[1]


class TopKOp(Op, kind="top_k"):
    k: int
    axis: int = -1
    operands = "number"
    output_count = 2

    def expand(self, x: Symbol) -> tuple[Symbol, Symbol]:
        # NaN is unordered, and would corrupt the order of the other elements.
        indices = TopKIndices(self.k, self.axis)(where(isnan(x), np.inf, x) if x.dtype.kind == "f" else x)
        return take_along_axis(x, indices, self.axis), indices


class AscendingIndices(Op):
    """The stable ascending order along an axis, as ONNX's TopK gives it. It does not handle NaN."""

    axis: int

    def infer(self, x: Symbol) -> TensorType:
        return TensorType(x.shape, INT64)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node_with_outputs(2, "TopK", x, [onnx.lengths(x)[self.axis]], axis=self.axis, largest=0)[1]


class ArgSort(Op, kind="argsort"):
    axis: int | None = -1
    operands = "number"

    def expand(self, x: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        if 0 in x.shape:
            return cast(x, INT64)
        if x.dtype.kind != "f":
            return AscendingIndices(axis)(x)
        # NaN ties with infinity in the first pass, and the second moves it behind.
        order = AscendingIndices(axis)(where(isnan(x), np.inf, x))
        is_nan = GatherElements(axis)(cast(isnan(x), INT64), order)
        return GatherElements(axis)(order, AscendingIndices(axis)(is_nan))


class Sort(Op, kind="sort"):
    axis: int | None = -1

    def expand(self, x: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        return take_along_axis(x, ArgSort(axis)(x), axis)


def compact(ids: Symbol, keep: Symbol, count: DimSize) -> Symbol:
    """The first `count` of each row's integers where `keep` is true, in order and padded with -1."""
    place = cumsum(cast(keep, INT64), 1) - 1
    keep = keep & (place < count)
    return ScatterElements(1)(where(keep, ids + 1, 0), where(keep, place, 0), count) - 1


@function
def sort(x: Operand, axis: int | None = -1, *, name: str | None = None) -> Symbol:
    """The elements in ascending order along an axis, or of the flattened x. NaN comes last."""
    return Sort(None if axis is None else check_int(axis, "axis"))(x, name=name)


@function
def argsort(x: Operand, axis: int | None = -1, *, name: str | None = None) -> Symbol:
    """The indices that would `sort` x. Equal elements keep their order."""
    return ArgSort(None if axis is None else check_int(axis, "axis"))(x, name=name)


@function
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The index of the first maximum along an axis, or in the flattened x."""
    return ArgMax(None if axis is None else check_int(axis, "axis"), bool(keepdims))(x, name=name)


@function
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The index of the first minimum along an axis, or in the flattened x."""
    return ArgMin(None if axis is None else check_int(axis, "axis"), bool(keepdims))(x, name=name)


@function
def top_k(x: Operand, k: int, axis: int = -1, *, name: str | None = None) -> tuple[Symbol, Symbol]:
    """The k largest values along an axis, in descending order, and their indices. NaN ranks as infinity.

    Returns:
        (values, indices), each in the shape of x with size k on `axis`.

    Example:
        >>> fei.evaluate(lambda x: sym.top_k(x, 2))(np.array([1.0, 5.0, 3.0]))
        (array([5., 3.]), array([1, 2]))
    """
    values, indices = TopKOp(check_int(k, "k", 1), check_int(axis, "axis")).apply(x, name=name)
    return values, indices
