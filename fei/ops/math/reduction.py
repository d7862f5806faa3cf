"""Reductions over axes: sum, mean, max, min, any, all and logsumexp."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, FLOAT32, FLOAT64, Array, TensorType, element_count, some_axes
from fei.graph.validation import check_ints
from fei.ops.base.elementwise import Cast, cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math.exponential import exp, log
from fei.ops.math.logic import isfinite, where

Axis: TypeAlias = int | Sequence[int] | None

# ONNX Runtime sums sequentially, which in float32 loses two digits over this many elements.
_MAX_FLOAT32_SUM = 1 << 16


def as_axis(axis: Axis) -> int | tuple[int, ...] | None:
    """Validate NumPy's `axis` argument, and return it as an operator attribute."""
    return None if axis is None else check_ints(axis, "axis")


class Reduction(Op):
    """Base class for operators with NumPy's `axis` and `keepdims`."""

    axis: int | tuple[int, ...] | None = None
    keepdims: bool = False
    operands = "number"

    def axes(self, x: Symbol | Array) -> tuple[int, ...]:
        """The reduced axes, in order."""
        return tuple(sorted(some_axes(self.axis, x.ndim)))

    def count(self, x: Symbol) -> DimSize:
        """The number of elements that are reduced into each result."""
        return product([length(x, axis) for axis in self.axes(x)])

    def restore(self, reduced: Symbol, x: Symbol) -> Symbol:
        """Reinsert the reduced axes with size 1, so that the result broadcasts against x."""
        axes = self.axes(x)
        return reshape(reduced, [1 if axis in axes else length(x, axis) for axis in range(x.ndim)])

    def reduce(self, onnx: Emitter, op_type: str, values: Symbol | str, x: Symbol) -> str:
        """Emit an ONNX reduction of `values`, which have the shape of x."""
        return onnx.node(op_type, values, self.axes(x), keepdims=int(self.keepdims))

    def infer(self, x: Symbol) -> TensorType:
        axes = self.axes(x)
        shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if self.keepdims or axis not in axes]
        return TensorType(tuple(shape), x.dtype)

    def simplify(self, x: Symbol) -> Symbol | None:
        return None if self.axes(x) else x


class ReduceSum(Reduction, kind="sum"):
    def evaluate(self, x: Array) -> Any:
        return x.sum(self.axes(x), keepdims=self.keepdims)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        count = element_count(x.shape[axis] for axis in self.axes(x))
        if x.dtype == FLOAT32 and isinstance(count, int) and count > _MAX_FLOAT32_SUM:
            return onnx.node("Cast", self.reduce(onnx, "ReduceSum", onnx.node("Cast", x, to=FLOAT64), x), to=FLOAT32)
        counts_booleans = isinstance(x.node.op, Cast) and x.node.inputs[0].dtype == BOOL
        if x.dtype.kind == "f" or counts_booleans or 0 in x.shape:
            return self.reduce(onnx, "ReduceSum", x, x)
        # ReduceSum adds integers in float64, which drops digits past 2 ** 53. CumSum does not.
        total = onnx.name(x)
        for axis in reversed(self.axes(x)):
            if not isinstance(x.shape[axis], int):  # a dynamic axis may be empty
                total = onnx.node("Pad", total, [1, 0], np.zeros((), x.dtype), [axis])
            last = np.array([-1] if self.keepdims else -1)
            total = onnx.node("Gather", onnx.node("CumSum", total, np.array(axis)), last, axis=axis)
        return total

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return broadcast_to(self.restore(cotangent, x), lengths(x))


class ReduceMax(Reduction, kind="max"):
    def infer(self, x: Symbol) -> TensorType:
        if 0 in [x.shape[axis] for axis in self.axes(x)]:
            raise ShapeError("an empty axis has no largest or smallest element")
        return super().infer(x)

    def evaluate(self, x: Array) -> Any:
        return x.max(self.axes(x), keepdims=self.keepdims)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        if x.dtype.kind != "f":
            # ReduceMax can pick the wrong integer from 2 ** 31 up, and ArgMax does not.
            largest = onnx.name(x)
            for axis in self.axes(x):
                largest = onnx.node("GatherElements", largest, onnx.node("ArgMax", largest, axis=axis), axis=axis)
            return largest if self.keepdims else onnx.node("Squeeze", largest, self.axes(x))
        largest = self.reduce(onnx, "ReduceMax", x, x)
        if onnx.portable:
            return largest
        # ONNX Runtime ignores a NaN unless it comes first.
        nans = self.reduce(onnx, "ReduceMax", onnx.node("Cast", onnx.node("IsNaN", x), to=x.dtype), x)
        return onnx.node("Where", onnx.node("Cast", nans, to=BOOL), np.array(np.nan, x.dtype), largest)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        is_max = x == self.restore(y, x)
        return where(is_max, self.restore(cotangent, x) / sum(cast(is_max, x.dtype), self.axes(x), keepdims=True), 0)


class ReduceMin(Reduction, kind="min"):
    def expand(self, x: Symbol) -> Symbol:
        return -max(-x, self.axis, self.keepdims)


class AnyTrue(Reduction, kind="any"):
    operands = "bool"

    def expand(self, x: Symbol) -> Symbol:
        return sum(cast(x, FLOAT32), self.axis, self.keepdims) > 0


class AllTrue(Reduction, kind="all"):
    operands = "bool"

    def expand(self, x: Symbol) -> Symbol:
        return ~any(~x, self.axis, self.keepdims)


class LogSumExp(Reduction, kind="logsumexp"):
    operands = "float"

    def expand(self, x: Symbol) -> Symbol:
        # Subtracting the maximum keeps exp from overflowing. The result does not depend on it, so it needs no gradient.
        shift = max(stop_gradient(x), self.axis, self.keepdims)
        total = sum(exp(x - self.restore(where(isfinite(shift), shift, 0), x)), self.axis, self.keepdims)
        return shift + log(where(total == 0, 1, total))  # a row of -inf gives -inf, with the gradient 0


class ReduceMean(Reduction, kind="mean"):
    operands = "float"

    def expand(self, x: Symbol) -> Symbol:
        return sum(x, self.axis, keepdims=self.keepdims) / self.count(x)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return self.reduce(onnx, "ReduceMean", x, x)


def sum_to(x: Symbol, like: Symbol) -> Symbol:
    """The VJP of broadcasting: sum x down to the shape of `like`."""
    if x.shape == like.shape:
        return x
    extra = x.ndim - like.ndim
    axes = [axis for axis in range(x.ndim) if x.shape[axis] != 1 and (axis < extra or like.shape[axis - extra] == 1)]
    return reshape(sum(x, axes, keepdims=True), lengths(like))


@function
def sum(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The sum over some axes, or over all."""
    return ReduceSum(as_axis(axis), bool(keepdims))(x, name=name)


@function
def mean(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The mean over some axes, or over all."""
    return ReduceMean(as_axis(axis), bool(keepdims))(x, name=name)


@function
def max(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The largest element over some axes, or over all. Equal elements share the gradient."""
    return ReduceMax(as_axis(axis), bool(keepdims))(x, name=name)


@function
def min(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """The smallest element over some axes, or over all. Equal elements share the gradient."""
    return ReduceMin(as_axis(axis), bool(keepdims))(x, name=name)


@function
def any(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """Whether any element is true, over some axes or over all."""
    return AnyTrue(as_axis(axis), bool(keepdims))(x, name=name)


@function
def all(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """Whether every element is true, over some axes or over all."""
    return AllTrue(as_axis(axis), bool(keepdims))(x, name=name)


@function
def logsumexp(x: Operand, axis: Axis = None, keepdims: bool = False, *, name: str | None = None) -> Symbol:
    """log(sum(exp(x))) over some axes, or over all, without overflow. Elements that are -inf contribute nothing.

    Example:
        >>> fei.evaluate(sym.logsumexp)(np.array([1000.0, 1000.0])).round(3).item()
        1000.693
    """
    return LogSumExp(as_axis(axis), bool(keepdims))(x, name=name)
