"""Slice and pad, and split and concatenate, along one axis. The operators of each pair are each other's VJPs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim, differ, exceeds, simpler
from fei.graph.types import Array, Shape, TensorType, one_axis
from fei.graph.validation import check_int
from fei.ops.base.reshape import Rearrangement, filled_like, reshape
from fei.ops.base.size import DimSize, dim_of, length, lengths
from fei.ops.tensor.dims import max_dim


def _with_length(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


class Slice(Rearrangement):
    """`count` elements of one axis, `step` apart from `start`. All of them must be in range."""

    axis: int
    step: int = 1

    def infer(self, x: Symbol, start: Symbol, count: Symbol) -> TensorType:
        size, number = x.shape[self.axis], dim_of(count)
        if number != 0 and start.value is not None:
            first = dim_of(start)
            ends = (first, first + (number - 1) * self.step)
            if exceeds(0, number) or any(exceeds(0, end) or exceeds(end + 1, size) for end in ends):
                raise ShapeError(f"an axis of length {size} does not have {number} elements from position {first}")
        return TensorType(_with_length(x.shape, self.axis, number), x.dtype)

    def evaluate(self, x: Array, start: Array, count: Array) -> Any:
        return None if start.dtype == object else x.take(start + self.step * np.arange(int(count)), self.axis)

    def simplify(self, x: Symbol, start: Symbol, count: Symbol) -> Symbol | None:
        size = x.shape[self.axis]
        return x if dim_of(count) == size and (self.step == 1 or size in (0, 1)) else None

    def emit(self, onnx: Emitter, x: Symbol, start: Symbol, count: Symbol) -> str:
        first, number = dim_of(start), dim_of(count)
        if number == 0:
            return onnx.node("Slice", x, [0], [0], [self.axis])
        # ONNX counts a negative stop from the end, so a reversed slice that includes 0 stops at the lowest int64.
        before_start = np.array([np.iinfo(np.int64).min])
        if isinstance(first, int) and isinstance(number, int):
            stop: Any = [first + number * self.step] if first + number * self.step >= 0 else before_start
        else:
            stop = onnx.node("Add", [start], onnx.node("Mul", [count], [self.step]))
            if self.step < 0:
                stop = onnx.node("Where", onnx.node("Less", stop, [0]), before_start, stop)
        return onnx.node("Slice", x, [start], stop, [self.axis], [self.step])

    def gradient(self, dy: Symbol, y: Symbol, x: Symbol, start: Symbol, count: Symbol) -> Symbol | None:
        return None if dim_of(count) == 0 else unslice_axis(dy, self.axis, start, length(x, self.axis), self.step)


class Pad(Op):
    """Zero padding. The inputs after x are a (before, after) pair for each of `axes`."""

    axes: tuple[int, ...]

    def infer(self, x: Symbol, *amounts: Symbol) -> TensorType:
        shape = list(x.shape)
        for axis, before, after in zip(self.axes, amounts[::2], amounts[1::2], strict=True):
            shape[axis] += dim_of(before) + dim_of(after)
        return TensorType(tuple(shape), x.dtype)

    def simplify(self, x: Symbol, *amounts: Symbol) -> Symbol | None:
        return x if all(dim_of(amount) == 0 for amount in amounts) else None

    def emit(self, onnx: Emitter, x: Symbol, *amounts: Symbol) -> str:
        return onnx.node("Pad", x, [*amounts[::2], *amounts[1::2]], "", self.axes)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, *amounts: Symbol) -> Symbol:
        for axis, before in zip(self.axes, amounts[::2], strict=True):
            cotangent = slice_axis(cotangent, axis, before, length(x, axis))
        return cotangent


class Concatenate(Op, kind="concatenate"):
    axis: int = 0
    operands = "same"
    evaluates_unknowns = True

    def infer(self, first: Symbol, *others: Symbol) -> TensorType:
        axis, shape = one_axis(self.axis, first.ndim), list(first.shape)
        for other in others:
            if other.ndim != first.ndim:
                raise ShapeError("they have different numbers of axes")
            for i, dim in enumerate(other.shape):
                if i != axis and differ(dim, shape[i]):
                    raise ShapeError(f"axis {i} differs")
                shape[i] = shape[i] + dim if i == axis else simpler(shape[i], dim)
        return TensorType(tuple(shape), first.dtype)

    def evaluate(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)

    def simplify(self, first: Symbol, *others: Symbol) -> Symbol | None:
        return None if others else first

    def emit(self, onnx: Emitter, *parts: Symbol) -> str:
        return onnx.node("Concat", *parts, axis=self.axis)

    def gradient(self, cotangent: Symbol, y: Symbol, *parts: Symbol) -> Sequence[Symbol]:
        return split_axis(cotangent, self.axis, [length(part, self.axis) for part in parts])


class SplitAxis(Rearrangement):
    """Splits one axis into consecutive parts. Its VJP is one concatenation, where slices would need a pad each."""

    axis: int
    count: int

    @property
    def output_count(self) -> int:
        return self.count

    def infer(self, x: Symbol, *sizes: Symbol) -> tuple[TensorType, ...]:
        parts, total = [dim_of(size) for size in sizes], x.shape[self.axis]
        if differ(sum(parts), total) or any(isinstance(part, int) and part < 0 for part in parts):
            raise ShapeError(f"an axis of length {total} cannot be split into parts of {parts!r:.80}")
        return tuple(TensorType(_with_length(x.shape, self.axis, part), x.dtype) for part in parts)

    def evaluate(self, x: Array, *sizes: Array) -> tuple[Array, ...]:
        return tuple(np.split(x, list(itertools.accumulate(map(int, sizes[:-1]))), self.axis))

    def emit(self, onnx: Emitter, x: Symbol, *sizes: Symbol) -> list[str]:
        return onnx.node_with_outputs(self.count, "Split", x, sizes, axis=self.axis)

    def gradient(self, cotangents: Sequence[Symbol | None], parts: Sequence[Symbol], *inputs: Symbol) -> Symbol:
        filled = [filled_like(part, 0) if dy is None else dy for dy, part in zip(cotangents, parts, strict=True)]
        return concatenate(filled, self.axis)


def slice_axis(x: Symbol, axis: int, start: DimSize, count: DimSize, step: int = 1) -> Symbol:
    """`count` elements of one axis."""
    return Slice(axis % x.ndim, step)(x, start, count)


def unslice_axis(x: Symbol, axis: int, start: DimSize, size: DimSize, step: int = 1) -> Symbol:
    """The VJP of `slice_axis`: x at its position on an axis of `size` elements, with zeros elsewhere."""
    dilated = interleave_zeros(flip_axis(x, axis) if step < 0 else x, axis, abs(step))
    span = length(dilated, axis)
    first = start - (span - 1) if step < 0 else start
    return pad_axes(dilated, {axis: (first, size - first - span)})


def split_axis(x: Symbol, axis: int, sizes: Sequence[DimSize]) -> tuple[Symbol, ...]:
    """Consecutive parts of one axis, whose sizes add up to its length."""
    return (x,) if len(sizes) == 1 else SplitAxis(axis % x.ndim, len(sizes)).apply(x, *sizes)


def pad_axes(x: Symbol, amounts: dict[int, tuple[DimSize, DimSize]]) -> Symbol:
    """Zeros before and after some axes."""
    return Pad(tuple(axis % x.ndim for axis in amounts))(x, *itertools.chain(*amounts.values()))


def flip_axis(x: Symbol, axis: int) -> Symbol:
    """One axis reversed."""
    return slice_axis(x, axis, length(x, axis) - 1, length(x, axis), -1)


def interleave_zeros(x: Symbol, axis: int, step: int) -> Symbol:
    """Dilate an axis: the elements of x `step` apart, with zeros between them."""
    if step == 1:
        return x
    shape = lengths(x)
    before, count, after = shape[:axis], shape[axis], shape[axis + 1 :]
    padded = pad_axes(reshape(x, [*before, count, 1, *after]), {axis + 1: (0, step - 1)})
    return slice_axis(reshape(padded, [*before, count * step, *after]), axis, 0, max_dim((count - 1) * step + 1, 0))


@function
def concatenate(parts: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> Symbol:
    """Tensors joined along an existing axis."""
    require(isinstance(parts, list | tuple) and parts, "concatenate needs a list of at least one symbol.")
    return Concatenate(check_int(axis, "axis"))(*parts, name=name)
