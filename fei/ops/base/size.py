"""Lengths as symbols. Operators take them as scalar inputs, which fold to constants once shapes are known."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Symbol, function, lift
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim, SymbolicDim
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
    """For rules: a length as an int where it is known. Rules that use this also work on exports' dynamic axes."""
    dim = x.shape[axis]
    return dim if isinstance(dim, int) else size(x, axis)


def lengths(x: Symbol) -> list[DimSize]:
    """`length` for every axis."""
    return [length(x, axis) for axis in range(x.ndim)]


def product(factors: Sequence[DimSize]) -> DimSize:
    """Some lengths multiplied together."""
    result: DimSize = 1
    for factor in factors:
        result = result * factor
    return result


def dim_of(x: Symbol) -> Dim:
    """For rules: the length that a scalar input stands for."""
    if x.shape != () or x.dtype.kind not in "iu":
        raise ShapeNotAgree(f"a length must be one whole number, not {x.dtype} of shape {x.shape}; divide with //")
    dim: Dim = SymbolicDim(f"size{x.node.serial}") if x.value is None else x.value.item()
    return dim


def as_lengths(shape: DimSize | Sequence[DimSize], what: str, minimum: int = 0) -> list[DimSize]:
    """A shape argument, whose items may be symbols."""
    items = shape if isinstance(shape, list | tuple | np.ndarray) else [shape]
    return [each if isinstance(each, Symbol) else check_int(each, f"each length in {what}", minimum) for each in items]


@function
def size(x: Operand, axis: int, *, name: str | None = None) -> Symbol:
    """The length of an axis, resolved at bind. Use it in `reshape`, `arange`, slices and arithmetic."""
    return Size(check_int(axis, "axis"))(x, name=name)
