"""Comparisons, logical operators and `where`."""

from typing import Any

import numpy as np

from fei.graph.core import Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, INT64, TensorType
from fei.ops.base.elementwise import Elementwise, ShapePreserving, cast


class Comparison(Elementwise):
    operands, arity = "number", 2

    def infer(self, *inputs: Symbol) -> TensorType:
        return super().infer(*inputs)._replace(dtype=BOOL)


class Equal(Comparison, kind="equal"):
    onnx, numpy = "Equal", np.equal


class Greater(Comparison, kind="greater"):
    onnx, numpy = "Greater", np.greater


class GreaterEqual(Comparison, kind="greater_equal"):
    onnx, numpy = "GreaterOrEqual", np.greater_equal


class Less(Comparison, kind="less"):
    onnx, numpy = "Less", np.less


class LessEqual(Comparison, kind="less_equal"):
    onnx, numpy = "LessOrEqual", np.less_equal


class NotEqual(ShapePreserving, kind="not_equal"):
    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        return ~equal(a, b)


class IsNan(ShapePreserving, kind="isnan"):
    def expand(self, x: Symbol) -> Symbol:
        return x != x


class IsFinite(ShapePreserving, kind="isfinite"):
    operands = "number"

    def expand(self, x: Symbol) -> Symbol:
        return abs(x) < np.inf


class LogicalNot(Elementwise, kind="logical_not"):
    onnx, numpy, operands = "Not", np.logical_not, "bool"


class LogicalAnd(Elementwise, kind="logical_and"):
    onnx, numpy, operands, arity = "And", np.logical_and, "bool", 2


class LogicalOr(Elementwise, kind="logical_or"):
    onnx, numpy, operands, arity = "Or", np.logical_or, "bool", 2


class LogicalXor(Elementwise, kind="logical_xor"):
    onnx, numpy, operands, arity = "Xor", np.logical_xor, "bool", 2


class Where(Elementwise, kind="where"):
    operands, promoted, arity = "same", slice(1, None), 3
    evaluates_unknowns = True

    def evaluate(self, *arrays: Any) -> Any:
        return np.where(*arrays)

    def simplify(self, condition: Symbol, yes: Symbol, no: Symbol) -> Symbol | None:
        if condition.dtype != BOOL:
            return where(cast(condition, BOOL), yes, no)
        if yes.dtype == BOOL:  # ONNX Runtime has no boolean Where
            return cast(where(condition, cast(yes, INT64), cast(no, INT64)), BOOL)
        return None

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Where", *inputs)

    def gradient(self, cotangent: Symbol, y: Symbol, condition: Symbol, yes: Symbol, no: Symbol) -> list[Symbol | None]:
        return [None, where(condition, cotangent, 0), where(condition, 0, cotangent)]


@function
def equal(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a == b."""
    return Equal()(a, b, name=name)


@function
def not_equal(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a != b."""
    return NotEqual()(a, b, name=name)


@function
def greater(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a > b."""
    return Greater()(a, b, name=name)


@function
def greater_equal(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a >= b."""
    return GreaterEqual()(a, b, name=name)


@function
def less(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a < b."""
    return Less()(a, b, name=name)


@function
def less_equal(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a <= b."""
    return LessEqual()(a, b, name=name)


@function
def logical_not(x: Operand, *, name: str | None = None) -> Symbol:
    """~x."""
    return LogicalNot()(x, name=name)


@function
def logical_and(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a & b."""
    return LogicalAnd()(a, b, name=name)


@function
def logical_or(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a | b."""
    return LogicalOr()(a, b, name=name)


@function
def logical_xor(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a ^ b."""
    return LogicalXor()(a, b, name=name)


@function
def where(condition: Operand, yes: Operand, no: Operand, *, name: str | None = None) -> Symbol:
    """`yes` where the condition is true, and `no` elsewhere."""
    return Where()(condition, yes, no, name=name)


@function
def isnan(x: Operand, *, name: str | None = None) -> Symbol:
    """True where x is NaN."""
    return IsNan()(x, name=name)


@function
def isfinite(x: Operand, *, name: str | None = None) -> Symbol:
    """True where x is neither infinite nor NaN."""
    return IsFinite()(x, name=name)
