"""Dimension sizes as symbols. Operators take them as scalar inputs, which fold to constants once shapes are known."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function, lift
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim, SymbolicDim, is_known
from fei.graph.types import INT64, TensorType, one_axis
from fei.graph.validation import check_int

DimSize: TypeAlias = int | Symbol


class Size(Op, kind="size"):
    axis: int

    def infer(self, x: Symbol) -> TensorType:
        dim = x.shape[one_axis(self.axis, x.ndim)]
        return TensorType((), INT64, np.array(dim, object if isinstance(dim, SymbolicDim) else INT64))

    def simplify(self, x: Symbol) -> Symbol | None:
        dim = x.shape[self.axis]
        return lift(dim) if isinstance(dim, int) else None

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Gather", onnx.node("Shape", x), np.array(self.axis))


def length(x: Symbol, axis: int) -> DimSize:
    """The size of an axis, inside an operator's rule: an int if it is static, and otherwise a scalar symbol.

    Rules that use this instead of `x.shape` also work on the dynamic axes of an export.
    """
    dim = x.shape[axis]
    return dim if isinstance(dim, int) else lift(dim) if is_known(dim) else size(x, axis)


def lengths(x: Symbol) -> list[DimSize]:
    """`length` for every axis."""
    return [length(x, axis) for axis in range(x.ndim)]


def product(factors: Sequence[DimSize]) -> DimSize:
    """The product of some dimension sizes."""
    return math.prod(factors)


def dim_of(x: Symbol) -> Dim:
    """The dimension, static or symbolic, that a scalar input represents."""
    if x.shape != () or x.dtype.kind not in "iu":
        raise ShapeError(f"a length must be one whole number, not {x.dtype} of shape {x.shape}; divide with //")
    dim: Dim = SymbolicDim(f"size{x.node.serial}.{x.index}") if x.value is None else x.value.item()
    return dim


def as_lengths(shape: DimSize | Sequence[DimSize | Dim], what: str, minimum: int = 0) -> list[DimSize]:
    """Validate a shape argument, whose items may be symbols, and return it as a list."""
    items = shape if isinstance(shape, list | tuple | np.ndarray) else [shape]
    name = f"each length in {what}"
    return [lift(dim) if isinstance(dim, Symbol | SymbolicDim) else check_int(dim, name, minimum) for dim in items]


@function
def size(x: Operand, axis: int, *, name: str | None = None) -> Symbol:
    """The size of one axis, as a scalar symbol. Use it in `reshape`, `arange`, slices and arithmetic.

    Args:
        x: Any tensor. Its shape need not be known until the graph is bound.
        axis: The axis. A negative one counts from the end.

    Returns:
        An int64 scalar.

    Example:
        >>> fei.evaluate(lambda x: sym.arange(sym.size(x, 1)))(np.zeros((2, 3)))
        array([0, 1, 2])
    """
    return Size(check_int(axis, "axis"))(x, name=name)
