"""`cumsum` and `prod`."""

from typing import Any

import numpy as np

from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import specialize
from fei.graph.types import Array, TensorType, element_count, is_static, one_axis, static_shape
from fei.graph.validation import check_int
from fei.ops.base.reshape import filled_like, inverse, reshape, transpose
from fei.ops.base.size import DimSize, lengths, product
from fei.ops.math.reduction import Axis, Reduction, as_axis
from fei.ops.tensor.slicing import concatenate, slice_axis

# Enough halvings for any dynamic dimension.
_MAX_HALVINGS = 31


class Prod(Reduction, kind="prod"):
    evaluates_unknowns = True

    def evaluate(self, x: Array) -> Any:
        return x.prod(self.axes(x), keepdims=self.keepdims)

    def simplify(self, x: Symbol) -> Symbol | None:
        axes = self.axes(x)
        sizes = tuple(x.shape[axis] for axis in axes)
        specialize(*sizes)
        if x.dtype.kind == "f" or x.value is not None or 0 in sizes or not is_static(sizes):
            return super().simplify(x)
        # ReduceProd multiplies integers in float64, which drops digits past 2 ** 53.
        for axis, size in zip(axes, static_shape(sizes), strict=True):
            while size > 1:
                half, odd = divmod(size, 2)
                pairs = slice_axis(x, axis, 0, half) * slice_axis(x, axis, half, half)
                x, size = concatenate([pairs, slice_axis(x, axis, size - 1, 1)], axis) if odd else pairs, half + odd
        return reshape(x, [size for axis, size in enumerate(lengths(x)) if self.keepdims or axis not in axes])

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return self.reduce(onnx, "ReduceProd", x, x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        axes, count = self.axes(x), self.count(x)
        order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
        moved = transpose(x, order)
        columns = reshape(moved, [count, *lengths(moved)[len(axes) :]])
        others = _product_of_others(columns, count, _MAX_HALVINGS)
        return self.restore(cotangent, x) * transpose(reshape(others, lengths(moved)), inverse(order))


def _product_of_others(x: Symbol, count: DimSize, halvings: int) -> Symbol:
    """For each element, the product of the other elements on axis 0, computed as a tree.

    It never divides, so derivatives of every order are correct at zeros.
    """
    if not halvings or (isinstance(count, int) and count < 2):
        return filled_like(x, 1)
    half = (count + 1) // 2
    even = concatenate([x, filled_like(slice_axis(x, 0, 0, 1), 1)])
    a, b = slice_axis(even, 0, 0, half), slice_axis(even, 0, half, half)
    other_pairs = _product_of_others(a * b, half, halvings - 1)
    return slice_axis(concatenate([other_pairs * b, other_pairs * a]), 0, 0, count)


class Cumsum(Op, kind="cumsum"):
    axis: int | None = None
    reverse: bool = False
    operands = "number"

    def infer(self, x: Symbol) -> TensorType:
        if self.axis is None:
            return TensorType((element_count(x.shape),), x.dtype)
        one_axis(self.axis, x.ndim)
        return TensorType(x.shape, x.dtype)

    def simplify(self, x: Symbol) -> Symbol | None:
        return Cumsum(0, self.reverse)(reshape(x, product(lengths(x)))) if self.axis is None else None

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("CumSum", x, np.array(self.axis), reverse=int(self.reverse))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return Cumsum(self.axis, not self.reverse)(cotangent)


@function
def prod(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The product over some axes, or over all."""
    return Prod(as_axis(axis), bool(keepdims))(x, name=name)


@function
def cumsum(x: Operand, axis: int | None = None, *, name: str | None = None) -> Symbol:
    """The cumulative sum along an axis, or over the flattened x."""
    return Cumsum(None if axis is None else check_int(axis, "axis"))(x, name=name)
