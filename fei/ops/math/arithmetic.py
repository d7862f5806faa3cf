"""Arithmetic and rounding."""

from collections.abc import Sequence

import numpy as np

from fei.graph.core import ConstantOp, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import TensorType, broadcast_shapes
from fei.ops.base.elementwise import Elementwise, ShapePreserving
from fei.ops.math.composite import Composite
from fei.ops.math.logic import where


def is_number(x: Symbol, number: float) -> bool:
    """Whether a symbol is one particular scalar constant."""
    return isinstance(x.node.op, ConstantOp) and x.ndim == 0 and bool(x.node.op.value == number)


class Add(Elementwise, kind="add"):
    onnx, numpy, operands, arity = "Add", np.add, "number", 2
    evaluates_unknowns = True

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 0) else b if is_number(a, 0) else None

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [head, head]


class Subtract(Elementwise, kind="subtract"):
    onnx, numpy, operands, arity = "Sub", np.subtract, "number", 2
    evaluates_unknowns = True

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 0) else None

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [head, -head]


class Multiply(Elementwise, kind="multiply"):
    onnx, numpy, operands, arity = "Mul", np.multiply, "number", 2
    evaluates_unknowns = True

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 1) else b if is_number(a, 1) else None

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [head * b, head * a]


class Divide(Elementwise, kind="divide"):
    onnx, numpy, arity = "Div", np.divide, 2

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 1) else None

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [head / b, -(head / b) * y]


class FloorDivide(Composite, kind="floor_divide"):
    numpy, operands, arity = np.floor_divide, "number", 2
    evaluates_unknowns = True

    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        # Taking the remainder off first gives NumPy's answer where a / b itself would round up to a whole number.
        multiple = a - a % b
        return round(multiple / b) if a.dtype.kind == "f" else ExactQuotient()(multiple, b)

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> None:
        return None


class ExactQuotient(Elementwise):
    onnx, numpy, operands, arity = "Div", np.floor_divide, "number", 2

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Div", inputs[0], _nonzero(onnx, inputs[1]))


class Mod(Elementwise, kind="mod"):
    numpy, operands, arity = np.mod, "number", 2

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        a, b = inputs
        if a.dtype.kind != "f":
            return onnx.node("Mod", a, _nonzero(onnx, b))
        # ONNX's remainder of floats takes the dividend's sign, and NumPy's the divisor's.
        remainder = onnx.node("Mod", a, b, fmod=1)
        opposed = onnx.node("Less", onnx.node("Mul", remainder, onnx.node("Sign", b)), np.zeros((), a.dtype))
        return onnx.node("Where", opposed, onnx.node("Add", remainder, b), remainder)

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [head, -head * (a // b)]


def _nonzero(onnx: Emitter, divisor: Symbol) -> str | Symbol:
    """Integer division by zero would end the process."""
    if isinstance(divisor.node.op, ConstantOp) and divisor.node.op.value.all():
        return divisor
    return onnx.node("Where", onnx.node("Equal", divisor, np.array(0)), np.array(1), divisor)


class Negative(Elementwise, kind="negative"):
    onnx, numpy, operands = "Neg", np.negative, "number"
    evaluates_unknowns = True

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -head


class Abs(Elementwise, kind="abs"):
    onnx, numpy, operands = "Abs", np.abs, "number"

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x > 0, head, where(x < 0, -head, 0))


class Sign(Composite, kind="sign"):
    numpy, operands = np.sign, "number"

    def expand(self, x: Symbol) -> Symbol:
        return where(x > 0, 1, where(x < 0, -1, x))  # which keeps NaN

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> None:
        return None


class Choice(Elementwise):
    operands, arity = "number", 2

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        if inputs[0].dtype.kind == "f":
            return super().emit(onnx, *inputs)
        # The runtime's Max and Min can pick the wrong integer from 2 ** 31 up.
        return onnx.node("Where", onnx.node("Greater" if self.onnx == "Max" else "Less", *inputs), *inputs)


class Maximum(Choice, kind="maximum"):
    onnx, numpy = "Max", np.maximum

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [_if_greater(a, b, head), _if_greater(b, a, head)]


class Minimum(Choice, kind="minimum"):
    onnx, numpy = "Min", np.minimum

    def gradient(self, head: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [_if_greater(b, a, head), _if_greater(a, b, head)]


def _if_greater(a: Symbol, b: Symbol, head: Symbol) -> Symbol:
    """A tie is shared, so that maximum(x, x) has the gradient of x."""
    return where(a > b, head, where(a == b, head * 0.5, 0))


class Floor(Elementwise, kind="floor"):
    onnx, numpy = "Floor", np.floor

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> None:
        return None


class Ceil(Elementwise, kind="ceil"):
    onnx, numpy = "Ceil", np.ceil

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> None:
        return None


class Round(Elementwise, kind="round"):
    onnx, numpy = "Round", np.rint

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> None:
        return None


class Clip(ShapePreserving, kind="clip"):
    """Its inputs are x and then the bounds that it has."""

    has_min: bool = True
    has_max: bool = True
    operands = "number"

    def accepts(self, count: int) -> bool:
        return count == 1 + self.has_min + self.has_max

    def infer(self, x: Symbol, *bounds: Symbol) -> TensorType:
        return TensorType(broadcast_shapes(x.shape, *(each.shape for each in bounds)), x.dtype)

    def simplify(self, x: Symbol, *bounds: Symbol) -> Symbol | None:
        # Integers may be lengths, which must fold, and the runtime's Clip is wrong for large ones.
        return None if bounds and x.dtype.kind == "f" else self.expand(x, *bounds)

    def expand(self, x: Symbol, *bounds: Symbol) -> Symbol:
        x = maximum(x, bounds[0]) if self.has_min else x
        return minimum(x, bounds[-1]) if self.has_max else x

    def can_emit(self, *inputs: Symbol) -> bool:
        # ONNX takes a missing bound to be the largest finite number, and would clip infinity to it.
        return self.has_min and self.has_max and all(each.ndim == 0 for each in inputs[1:])

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Clip", *inputs)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, *bounds: Symbol) -> Sequence[Symbol]:
        for_bounds = []
        if self.has_max:
            above = (maximum(x, bounds[0]) if self.has_min else x) > bounds[-1]
            for_bounds, head = [where(above, head, 0)], where(above, 0, head)
        if self.has_min:
            below = x < bounds[0]
            for_bounds, head = [where(below, head, 0), *for_bounds], where(below, 0, head)
        return [head, *for_bounds]


@function
def add(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a + b."""
    return Add()(a, b, name=name)


@function
def subtract(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a - b."""
    return Subtract()(a, b, name=name)


@function
def multiply(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a * b."""
    return Multiply()(a, b, name=name)


@function
def divide(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a / b, which is a float even for integers."""
    return Divide()(a, b, name=name)


@function
def floor_divide(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a // b."""
    return FloorDivide()(a, b, name=name)


@function
def mod(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a % b, which has the sign of b."""
    return Mod()(a, b, name=name)


@function
def negative(x: Operand, *, name: str | None = None) -> Symbol:
    """-x."""
    return Negative()(x, name=name)


@function
def abs(x: Operand, *, name: str | None = None) -> Symbol:
    """|x|, whose gradient at 0 is 0."""
    return Abs()(x, name=name)


@function
def maximum(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The larger of each pair. Equal elements share the gradient."""
    return Maximum()(a, b, name=name)


@function
def minimum(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The smaller of each pair. Equal elements share the gradient."""
    return Minimum()(a, b, name=name)


@function
def floor(x: Operand, *, name: str | None = None) -> Symbol:
    """The whole number at or below x. Its gradient is 0."""
    return Floor()(x, name=name)


@function
def round(x: Operand, *, name: str | None = None) -> Symbol:
    """The nearest whole number, or the even one at a half. Its gradient is 0."""
    return Round()(x, name=name)


@function
def ceil(x: Operand, *, name: str | None = None) -> Symbol:
    """The whole number at or above x. Its gradient is 0."""
    return Ceil()(x, name=name)


@function
def sign(x: Operand, *, name: str | None = None) -> Symbol:
    """-1, 0 or 1. Its gradient is 0."""
    return Sign()(x, name=name)


@function
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, *, name: str | None = None) -> Symbol:
    """x, raised to `min` and then lowered to `max`. Either may be a symbol. Exactly at a bound, x gets the gradient."""
    bounds = [each for each in (min, max) if each is not None]
    return Clip(min is not None, max is not None)(x, *bounds, name=name)
