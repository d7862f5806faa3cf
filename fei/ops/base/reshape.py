"""Operators that change a tensor's shape: reshape, transpose, broadcast and flatten."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim, differ
from fei.graph.types import Array, Shape, TensorType, element_count, some_axes
from fei.graph.validation import check_ints
from fei.ops.base.elementwise import Cast
from fei.ops.base.size import DimSize, as_lengths, dim_of, length, lengths, product


class Rearrangement(Op):
    """Base class for operators whose output only contains elements of their first input."""

    rearranges = True
    evaluates_unknowns = True


class Reshape(Rearrangement, kind="reshape"):
    def infer(self, x: Symbol, *sizes: Symbol) -> TensorType:
        shape: list[Dim] = [dim_of(size) for size in sizes]
        requested, count = tuple(shape), element_count(x.shape)
        if shape.count(-1) == 1 and 0 not in shape:
            shape[shape.index(-1)] = count // element_count(dim for dim in shape if dim != -1)
        if differ(count, element_count(shape)) or any(isinstance(dim, int) and dim < 0 for dim in shape):
            raise ShapeError(f"its {count} elements do not fit the shape {requested}")
        return TensorType(tuple(shape), x.dtype)

    def evaluate(self, x: Array, *sizes: Array) -> Array:
        return x.reshape([int(size) for size in sizes])

    def simplify(self, x: Symbol, *sizes: Symbol) -> Symbol | None:
        if self.infer(x, *sizes).shape == x.shape:
            return x
        return self(x.node.inputs[0], *sizes) if isinstance(x.node.op, Reshape) else None

    def emit(self, onnx: Emitter, x: Symbol, *sizes: Symbol) -> str:
        return onnx.node("Reshape", x, sizes, allowzero=int(0 in self.infer(x, *sizes).shape))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, *sizes: Symbol) -> Symbol:
        return reshape(cotangent, lengths(x))


class Transpose(Rearrangement, kind="transpose"):
    axes: tuple[int, ...] | None = None

    def order(self, rank: int) -> tuple[int, ...]:
        """The permutation: the input axis for each output axis."""
        if self.axes is not None and len(self.axes) != rank:
            raise ShapeError(f"{self.axes} does not list all of its {rank} axes")
        return some_axes(self.axes or range(rank)[::-1], rank)

    def infer(self, x: Symbol) -> TensorType:
        return TensorType(tuple(x.shape[axis] for axis in self.order(x.ndim)), x.dtype)

    def infer_back(self, output: Shape, x: None) -> Shape:
        return tuple(output[axis] for axis in inverse(self.order(len(output))))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order(x.ndim))

    def simplify(self, x: Symbol) -> Symbol | None:
        order = self.order(x.ndim)
        if isinstance(x.node.op, Transpose):
            inner_order = x.node.op.order(x.ndim)
            return transpose(x.node.inputs[0], [inner_order[axis] for axis in order])
        return x if order == tuple(range(x.ndim)) else None

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Transpose", x, perm=self.order(x.ndim))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return transpose(cotangent, inverse(self.order(x.ndim)))


def inverse(order: Sequence[int]) -> list[int]:
    """The inverse of a permutation."""
    return sorted(range(len(order)), key=order.__getitem__)


class BroadcastTo(Rearrangement, kind="broadcast_to"):
    def infer(self, x: Symbol, *sizes: Symbol) -> TensorType:
        shape = tuple(dim_of(size) for size in sizes)
        pairs = zip(x.shape[::-1], shape[::-1], strict=False)
        if x.ndim > len(shape) or any(dim != 1 and differ(dim, requested) for dim, requested in pairs):
            raise ShapeError(f"it does not broadcast to {shape}")
        return TensorType(shape, x.dtype)

    def evaluate(self, x: Array, *sizes: Array) -> Any:
        # Floats are cheaper to broadcast in a fused kernel than to read from memory.
        return None if x.dtype.kind == "f" else np.broadcast_to(x, [int(size) for size in sizes])

    def simplify(self, x: Symbol, *sizes: Symbol) -> Symbol | None:
        return x if self.infer(x, *sizes).shape == x.shape else None

    def emit(self, onnx: Emitter, x: Symbol, *sizes: Symbol) -> str:
        return onnx.node("Expand", x, sizes)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, *sizes: Symbol) -> Symbol:
        return cotangent


class Flatten(Rearrangement, kind="flatten"):
    def expand(self, x: Symbol) -> Symbol:
        if x.ndim == 0:
            raise ShapeError("it has no batch axis")
        return reshape(x, (length(x, 0), product(lengths(x)[1:])))

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Flatten", x)


def filled_like(x: Symbol, value: float) -> Symbol:
    """A constant with the shape and dtype of x."""
    return broadcast_to(Cast(x.dtype.name)(value), lengths(x))


def along(vector: Symbol, axis: int, rank: int) -> Symbol:
    """Reshape a vector so that it broadcasts along `axis` of a tensor with `rank` axes."""
    return reshape(vector, [length(vector, 0)] + [1] * (rank - 1 - axis % rank))


@function
def reshape(x: Operand, shape: DimSize | Sequence[DimSize], *, name: str | None = None) -> Symbol:
    """Give x a new shape. One dimension may be -1, and any may be a `sym.size`."""
    return Reshape()(x, *as_lengths(shape, "a shape", -1), name=name)


@function
def transpose(x: Operand, axes: Sequence[int] | None = None, *, name: str | None = None) -> Symbol:
    """Permute the axes, or reverse them if `axes` is None."""
    order = None if axes is None else check_ints(axes, "each axis")
    return Transpose((order,) if isinstance(order, int) else order)(x, name=name)


@function
def broadcast_to(x: Operand, shape: DimSize | Sequence[DimSize], *, name: str | None = None) -> Symbol:
    """Broadcast x to a shape, whose dimensions may be `sym.size` symbols."""
    return BroadcastTo()(x, *as_lengths(shape, "a shape"), name=name)


@function
def flatten(x: Operand, *, name: str | None = None) -> Symbol:
    """Merge all axes after the batch axis.

    Args:
        x: (batch, ...).

    Returns:
        (batch, features).

    Example:
        >>> sym.flatten(sym.variable("x", shape=(8, 3, 4, 4))).shape
        (8, 48)
    """
    return Flatten()(x, name=name)
