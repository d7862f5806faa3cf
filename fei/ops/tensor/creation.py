"""Tensor creation: ranges and constant fills."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fei.graph.core import ConstantOp, Op, Operand, Symbol, as_constant_array, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import INT64, Array, TensorType, as_dtype
from fei.graph.validation import check_number
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, filled_like
from fei.ops.base.size import DimSize, as_lengths, dim_of, lengths
from fei.ops.tensor.dims import as_length, range_length


class Iota(Op):
    """The int64 vector 0, 1, ..., count - 1."""

    def infer(self, count: Symbol) -> TensorType:
        return TensorType((dim_of(count),), INT64)

    def evaluate(self, count: Array) -> Any:
        return np.arange(int(count))

    def emit(self, onnx: Emitter, count: Symbol) -> str:
        return onnx.node("Range", np.array(0), count, np.array(1))


class Arange(Op, kind="arange"):
    step: int | float = 1
    count: int | None = None  # set for a float range, whose size must not depend on the graph's precision

    def expand(self, start: Symbol, stop: Symbol) -> Symbol:
        count = range_length(as_length(start), as_length(stop), int(self.step)) if self.count is None else self.count
        return Iota()(count) * self.step + start


class Full(Op, kind="full"):
    dtype: str | None = None

    def expand(self, value: Symbol, *sizes: Symbol) -> Symbol:
        return broadcast_to(cast(value, self.dtype or value.dtype), [as_length(size) for size in sizes])


class FullLike(Op, kind="full_like"):
    def expand(self, x: Symbol, value: Symbol) -> Symbol:
        return broadcast_to(cast(value, x.dtype), lengths(x))


class ZerosLike(Op, kind="zeros_like"):
    def expand(self, x: Symbol) -> Symbol:
        return filled_like(x, 0)


@function
def arange(
    start: float | Symbol, stop: float | Symbol | None = None, step: float = 1, *, name: str | None = None
) -> Symbol:
    """Values `step` apart, from `start` (or 0) up to but excluding `stop`. Integer bounds may be `sym.size` symbols."""
    first, last = (0, start) if stop is None else (start, stop)
    require(check_number(step, "step") != 0, "step cannot be 0.")
    if all(isinstance(value, Symbol | int | np.integer) for value in (first, last, step)):
        return Arange(int(step))(first, last, name=name)
    has_size = isinstance(first, Symbol) or isinstance(last, Symbol)
    require(not has_size, "with a sym.size as a bound, arange needs whole numbers. Scale its result instead.")
    count = math.ceil((check_number(last, "stop") - check_number(first, "start")) / step)
    return Arange(float(step), max(count, 0))(check_number(first, "start"), last, name=name)


@function
def full(
    shape: DimSize | Sequence[DimSize], fill_value: Operand, dtype: DTypeLike | None = None, *, name: str | None = None
) -> Symbol:
    """A tensor filled with one value. The dimensions may be `sym.size` symbols."""
    op = Full(None if dtype is None else as_dtype(dtype, "a filled tensor").name)
    if op.dtype and not isinstance(fill_value, Symbol):
        fill_value = ConstantOp(as_constant_array(fill_value))()  # not weakly typed, which would round it to float32
    return op(fill_value, *as_lengths(shape, "a shape"), name=name)


@function
def zeros(shape: DimSize | Sequence[DimSize], dtype: DTypeLike | None = None, *, name: str | None = None) -> Symbol:
    """Zeros, by default in the graph's precision."""
    return full(shape, 0.0, dtype, name=name)


@function
def ones(shape: DimSize | Sequence[DimSize], dtype: DTypeLike | None = None, *, name: str | None = None) -> Symbol:
    """Ones, by default in the graph's precision."""
    return full(shape, 1.0, dtype, name=name)


@function
def full_like(x: Operand, fill_value: Operand, *, name: str | None = None) -> Symbol:
    """A tensor with the shape and dtype of x, filled with one value."""
    return FullLike()(x, fill_value, name=name)


@function
def ones_like(x: Operand, *, name: str | None = None) -> Symbol:
    """Ones in the shape and dtype of x."""
    return full_like(x, 1, name=name)


@function
def zeros_like(x: Operand, *, name: str | None = None) -> Symbol:
    """Zeros in the shape and dtype of x."""
    return ZerosLike()(x, name=name)
