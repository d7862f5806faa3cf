"""Arithmetic, rounding, minimum, maximum and clipping."""

from collections.abc import Sequence

import numpy as np

from fei.graph.core import ConstantOp, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import TensorType, broadcast_shapes
from fei.ops.base.elementwise import Elementwise, ShapePreserving
from fei.ops.math.composite import Composite
from fei.ops.math.logic import where


def is_number(x: Symbol, number: float) -> bool:
    """Whether x is the scalar constant `number`."""
    return isinstance(x.node.op, ConstantOp) and x.ndim == 0 and bool(x.node.op.value == number)


class PiecewiseConstant(Elementwise):
    """Base class for step functions, whose gradient is zero."""

    def gradient(self, cotangent: Symbol, y: Symbol, *inputs: Symbol) -> None:
        return None


class Add(Elementwise, kind="add"):
    onnx, numpy, operands, arity = "Add", np.add, "number", 2
    evaluates_unknowns = True

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 0) else b if is_number(a, 0) else None

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [cotangent, cotangent]


class Subtract(Elementwise, kind="subtract"):
    onnx, numpy, operands, arity = "Sub", np.subtract, "number", 2
    evaluates_unknowns = True

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 0) else None

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [cotangent, -cotangent]


class Multiply(Elementwise, kind="multiply"):
    onnx, numpy, operands, arity = "Mul", np.multiply, "number", 2
    evaluates_unknowns = True

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 1) else b if is_number(a, 1) else None

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [cotangent * b, cotangent * a]


class Divide(Elementwise, kind="divide"):
    onnx, numpy, arity = "Div", np.divide, 2

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        return a if is_number(b, 1) else None

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [cotangent / b, -(cotangent / b) * y]


class FloorDivide(PiecewiseConstant, Composite, kind="floor_divide"):
    numpy, operands, arity = np.floor_divide, "number", 2
    evaluates_unknowns = True

    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        # Subtracting the remainder first matches NumPy where a / b would round up to an integer.
        multiple = a - a % b
        return round(multiple / b) if a.dtype.kind == "f" else ExactDivide()(multiple, b)


class ExactDivide(Elementwise):
    """Integer division of an exact multiple, for which ONNX's truncation equals NumPy's floor."""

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
        signs_differ = onnx.node("Less", onnx.node("Mul", remainder, onnx.node("Sign", b)), np.zeros((), a.dtype))
        return onnx.node("Where", signs_differ, onnx.node("Add", remainder, b), remainder)

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [cotangent, -cotangent * (a // b)]


def _nonzero(onnx: Emitter, divisor: Symbol) -> str | Symbol:
    """Replace zeros in an integer divisor by 1, because integer division by zero crashes the process."""
    if isinstance(divisor.node.op, ConstantOp) and divisor.node.op.value.all():
        return divisor
    return onnx.node("Where", onnx.node("Equal", divisor, np.array(0)), np.array(1), divisor)


class Negative(Elementwise, kind="negative"):
    onnx, numpy, operands = "Neg", np.negative, "number"
    evaluates_unknowns = True

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -cotangent


class Abs(Elementwise, kind="abs"):
    onnx, numpy, operands = "Abs", np.abs, "number"

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x > 0, cotangent, where(x < 0, -cotangent, 0))


class Sign(PiecewiseConstant, Composite, kind="sign"):
    numpy, operands = np.sign, "number"

    def expand(self, x: Symbol) -> Symbol:
        return where(x > 0, 1, where(x < 0, -1, x))  # propagates NaN


class MinMaxBase(Elementwise):
    """Base class for the elementwise maximum and minimum."""

    operands, arity = "number", 2

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        if inputs[0].dtype.kind == "f":
            return super().emit(onnx, *inputs)
        # ONNX Runtime's Max and Min can pick the wrong integer from 2 ** 31 up.
        return onnx.node("Where", onnx.node("Greater" if self.onnx == "Max" else "Less", *inputs), *inputs)


class Maximum(MinMaxBase, kind="maximum"):
    onnx, numpy = "Max", np.maximum

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [_select_if_greater(a, b, cotangent), _select_if_greater(b, a, cotangent)]


class Minimum(MinMaxBase, kind="minimum"):
    onnx, numpy = "Min", np.minimum

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        return [_select_if_greater(b, a, cotangent), _select_if_greater(a, b, cotangent)]


def _select_if_greater(a: Symbol, b: Symbol, cotangent: Symbol) -> Symbol:
    """The VJP of maximum(a, b) for a. Ties are split evenly, so that maximum(x, x) has the gradient of x."""
    return where(a > b, cotangent, where(a == b, cotangent * 0.5, 0))


class Floor(PiecewiseConstant, kind="floor"):
    onnx, numpy = "Floor", np.floor


class Ceil(PiecewiseConstant, kind="ceil"):
    onnx, numpy = "Ceil", np.ceil


class Round(PiecewiseConstant, kind="round"):
    onnx, numpy = "Round", np.rint


class Clip(ShapePreserving, kind="clip"):
    """Clamps x. The inputs are x, then the lower bound if `has_min`, then the upper bound if `has_max`."""

    has_min: bool = True
    has_max: bool = True
    operands, is_elementwise = "number", True

    def accepts(self, count: int) -> bool:
        return count == 1 + self.has_min + self.has_max

    def infer(self, x: Symbol, *bounds: Symbol) -> TensorType:
        return TensorType(broadcast_shapes(x.shape, *(bound.shape for bound in bounds)), x.dtype)

    def simplify(self, x: Symbol, *bounds: Symbol) -> Symbol | None:
        # Integers may be dimension sizes, which must fold, and ONNX Runtime's Clip is wrong for large ones.
        return None if bounds and x.dtype.kind == "f" else self.expand(x, *bounds)

    def expand(self, x: Symbol, *bounds: Symbol) -> Symbol:
        x = maximum(x, bounds[0]) if self.has_min else x
        return minimum(x, bounds[-1]) if self.has_max else x

    def can_emit(self, *inputs: Symbol) -> bool:
        # In ONNX a missing bound is the largest finite number, which would clip infinity.
        return self.has_min and self.has_max and all(bound.ndim == 0 for bound in inputs[1:])

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Clip", *inputs)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, *bounds: Symbol) -> Sequence[Symbol]:
        dbounds = []
        if self.has_max:
            above = (maximum(x, bounds[0]) if self.has_min else x) > bounds[-1]
            dbounds, cotangent = [where(above, cotangent, 0)], where(above, 0, cotangent)
        if self.has_min:
            below = x < bounds[0]
            dbounds, cotangent = [where(below, cotangent, 0), *dbounds], where(below, 0, cotangent)
        return [cotangent, *dbounds]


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
    """The elementwise maximum. Equal elements share the gradient."""
    return Maximum()(a, b, name=name)


@function
def minimum(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The elementwise minimum. Equal elements share the gradient."""
    return Minimum()(a, b, name=name)


@function
def floor(x: Operand, *, name: str | None = None) -> Symbol:
    """Round down to an integer. The gradient is 0."""
    return Floor()(x, name=name)


@function
def round(x: Operand, *, name: str | None = None) -> Symbol:
    """Round to the nearest integer, with ties to even. The gradient is 0."""
    return Round()(x, name=name)


@function
def ceil(x: Operand, *, name: str | None = None) -> Symbol:
    """Round up to an integer. The gradient is 0."""
    return Ceil()(x, name=name)


@function
def sign(x: Operand, *, name: str | None = None) -> Symbol:
    """The sign of x: -1, 0 or 1. The gradient is 0."""
    return Sign()(x, name=name)


@function
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, *, name: str | None = None) -> Symbol:
    """Clamp x to `min`, then to `max`. Either may be a symbol. Exactly at a bound, the gradient goes to x."""
    bounds = [bound for bound in (min, max) if bound is not None]
    return Clip(min is not None, max is not None)(x, *bounds, name=name)
