"""Base classes for elementwise operators, and the value-preserving ones: cast, identity and stop_gradient."""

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
        # Unless the other inputs are scalars, the missing input may have been broadcast.
        return output if all(x is None or x.ndim == 0 for x in inputs) else None


class Elementwise(ShapePreserving):
    """An operator that is one ONNX node and one NumPy function, with broadcasting."""

    onnx: ClassVar[str]
    numpy: ClassVar[Callable[..., Any]]
    arity: ClassVar[int] = 1
    is_elementwise = True
    operands = "float"

    def accepts(self, count: int) -> bool:
        return count == self.arity

    def infer(self, *inputs: Symbol) -> TensorType:
        return TensorType(broadcast_shapes(*(x.shape for x in inputs)), inputs[-1].dtype)

    def evaluate(self, *arrays: Array) -> Any:
        return type(self).numpy(*arrays)

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node(self.onnx, *inputs)


class Cast(ShapePreserving, kind="cast"):
    dtype: str
    rearranges = is_elementwise = True

    def infer(self, x: Symbol) -> TensorType:
        dtype = as_dtype(self.dtype, "cast")
        # A symbolic dimension keeps its value through an integer cast.
        return TensorType(x.shape, dtype, x.value if dtype.kind == "i" and _has_symbolic_dims(x) else None)

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def simplify(self, x: Symbol) -> Symbol | None:
        return x if x.dtype == self.dtype else None

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Cast", x, to=np.dtype(self.dtype))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent  # autodiff casts it to the dtype of x


def _has_symbolic_dims(x: Symbol) -> bool:
    return x.value is not None and x.value.dtype == object


class Identity(ShapePreserving, kind="identity"):
    rearranges = is_elementwise = True

    def expand(self, x: Symbol) -> Symbol:
        return x


class StopGradient(ShapePreserving, kind="stop_gradient"):
    operands, is_elementwise = "same", True

    def infer(self, x: Symbol) -> TensorType:
        return x.type

    def evaluate(self, x: Array) -> Array:
        return x

    def expand(self, x: Symbol) -> Symbol:
        return x

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> None:
        return None


class StraightThrough(Op):
    """The straight-through estimator: the value of the first input, with the gradient of the second.

    The value may be quantized integers. Only the parts of the surrogate that its gradient needs are computed.
    """

    def infer(self, value: Symbol, surrogate: Symbol) -> TensorType:
        return TensorType(value.shape, value.dtype)

    def simplify(self, value: Symbol, surrogate: Symbol) -> Symbol | None:
        return None if value.value is None else value

    def expand(self, value: Symbol, surrogate: Symbol) -> Symbol:
        return value

    def gradient(self, cotangent: Symbol, y: Symbol, value: Symbol, surrogate: Symbol) -> tuple[None, Symbol]:
        return None, cotangent


@function
def cast(x: Operand, dtype: DTypeLike, *, name: str | None = None) -> Symbol:
    """Convert x to another dtype, like `astype`. Floats are truncated toward zero when cast to integers.

    Example:
        >>> sym.cast(sym.variable("x", shape=(2,)), "int64").dtype.name
        'int64'
    """
    return Cast(as_dtype(dtype, "cast").name)(x, name=name)


@function
def identity(x: Operand, *, name: str | None = None) -> Symbol:
    """Return x unchanged. Use it to name the result of `+` or `@`.

    Example:
        >>> sym.identity(sym.variable("x") + 1, name="shifted").name
        'shifted'
    """
    return Identity()(x, name=name)


@function
def stop_gradient(x: Operand, *, name: str | None = None) -> Symbol:
    """Return x, treated as a constant by every gradient.

    Example:
        >>> fei.value_and_grad(lambda x: x * sym.stop_gradient(x))(3.0)[1][0].item()
        3.0
    """
    return StopGradient()(x, name=name)
