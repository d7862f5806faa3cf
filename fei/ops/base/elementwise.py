"""What all elementwise operators share, and the ones that only pass values on."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import Array, Shape, TensorType, as_dtype, broadcast_shapes


class ShapePreserving(Op):
    """An operator whose output has its inputs' broadcast shape."""

    def infer_back(self, output: Shape, *inputs: Symbol | None) -> Shape | None:
        # Beside anything larger than a scalar, the missing input could have been broadcast.
        return output if all(each is None or each.ndim == 0 for each in inputs) else None


class Elementwise(ShapePreserving):
    """An operator that is one ONNX node and one NumPy function, with broadcasting."""

    onnx: ClassVar[str]
    numpy: ClassVar[Callable[..., Any]]
    arity: ClassVar[int] = 1
    operands = "float"

    def accepts(self, count: int) -> bool:
        return count == self.arity

    def infer(self, *inputs: Symbol) -> TensorType:
        return TensorType(broadcast_shapes(*(each.shape for each in inputs)), inputs[-1].dtype)

    def evaluate(self, *arrays: Array) -> Any:
        return type(self).numpy(*arrays)

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node(self.onnx, *inputs)


class Cast(ShapePreserving, kind="cast"):
    dtype: str
    rearranges = True

    def infer(self, x: Symbol) -> TensorType:
        dtype = as_dtype(self.dtype, "cast")
        # A length is still that length as another kind of integer.
        return TensorType(x.shape, dtype, x.value if dtype.kind == "i" and _has_unknowns(x) else None)

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def simplify(self, x: Symbol) -> Symbol | None:
        return x if x.dtype == self.dtype else None

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Cast", x, to=np.dtype(self.dtype))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head  # the caller gives it the dtype of x


def _has_unknowns(x: Symbol) -> bool:
    return x.value is not None and x.value.dtype == object


class Identity(ShapePreserving, kind="identity"):
    rearranges = True

    def expand(self, x: Symbol) -> Symbol:
        return x


class StopGradient(ShapePreserving, kind="stop_gradient"):
    operands = "same"

    def infer(self, x: Symbol) -> TensorType:
        return x.type

    def evaluate(self, x: Array) -> Array:
        return x

    def expand(self, x: Symbol) -> Symbol:
        return x

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> None:
        return None


class StraightThrough(Op):
    """The straight-through estimator: the value of its first input, with the gradient of its second.

    The value may be of quantized integers. The surrogate is computed only as far as its gradient needs it.
    """

    def infer(self, value: Symbol, surrogate: Symbol) -> TensorType:
        return TensorType(value.shape, value.dtype)

    def simplify(self, value: Symbol, surrogate: Symbol) -> Symbol | None:
        return None if value.value is None else value

    def expand(self, value: Symbol, surrogate: Symbol) -> Symbol:
        return value

    def gradient(self, head: Symbol, y: Symbol, value: Symbol, surrogate: Symbol) -> tuple[None, Symbol]:
        return None, head


@function
def cast(x: Operand, dtype: DTypeLike, *, name: str | None = None) -> Symbol:
    """x as another dtype. Floats become integers by dropping the fraction."""
    return Cast(as_dtype(dtype, "cast").name)(x, name=name)


@function
def identity(x: Operand, *, name: str | None = None) -> Symbol:
    """x itself. Use it to give a name to the result of `+` or `@`."""
    return Identity()(x, name=name)


@function
def stop_gradient(x: Operand, *, name: str | None = None) -> Symbol:
    """x, treated as a constant by every gradient."""
    return StopGradient()(x, name=name)
