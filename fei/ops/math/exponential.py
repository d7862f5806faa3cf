"""Exponentials, logarithms, powers and roots."""

import math
from typing import ClassVar

import numpy as np

from fei.errors import BadArgument
from fei.graph.core import ConstantOp, Operand, Symbol, function, require
from fei.graph.tracer import tracer
from fei.graph.types import broadcast_shapes
from fei.graph.validation import check_number
from fei.ops.base.elementwise import Elementwise, ShapePreserving
from fei.ops.base.reshape import filled_like
from fei.ops.math.arithmetic import round
from fei.ops.math.composite import Composite
from fei.ops.math.logic import where

# Each multiplication adds a rounding error, so larger powers of floats use Pow.
_MAX_UNROLLED_POWER = 8


class Exp(Elementwise, kind="exp"):
    onnx, numpy = "Exp", np.exp

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * y


class Log(Elementwise, kind="log"):
    onnx, numpy = "Log", np.log

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / x


class Sqrt(Elementwise, kind="sqrt"):
    onnx, numpy = "Sqrt", np.sqrt

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * 0.5 / y


class Pow(Elementwise):
    """ONNX's Pow, which is slow. `power` avoids it where it can."""

    onnx, numpy, arity = "Pow", np.power, 2


class Expm1(Composite, kind="expm1"):
    numpy = np.expm1

    def expand(self, x: Symbol) -> Symbol:
        # Kahan's trick: dividing by log(u) cancels the error made in rounding exp(x) to u.
        u = exp(x)
        return where(abs(x) > 0.5, u - 1, where(u == 1, x, (u - 1) * (x / log(u))))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * exp(x)


class Log1p(Composite, kind="log1p"):
    numpy = np.log1p

    def expand(self, x: Symbol) -> Symbol:
        # Kahan's trick: x / (u - 1) cancels the error made in rounding 1 + x to u.
        u = 1 + x
        return where((u == 1) | (u == math.inf), x, log(u) * (x / (u - 1)))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / (1 + x)


class LogToBase(ShapePreserving, kind="log_to_base"):
    operands = "float"

    def expand(self, x: Symbol, base: Symbol) -> Symbol:
        return log(x) / log(base)


class FixedBaseLog(Composite):
    """A logarithm that is exact at the powers of its base, so that floor(log10(1000)) is 3."""

    base: ClassVar[int]

    def expand(self, x: Symbol) -> Symbol:
        y = log(x) / math.log(self.base)
        nearest = round(y)
        return where(Pow()(self.base, nearest) == x, nearest, y)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / math.log(self.base) / x


class Log2(FixedBaseLog, kind="log2"):
    numpy, base = np.log2, 2


class Log10(FixedBaseLog, kind="log10"):
    numpy, base = np.log10, 10


def _constant_exponent(exponent: Symbol) -> float | None:
    """The exponent's value if it is a scalar constant, and otherwise None."""
    return exponent.node.op.value.item() if isinstance(exponent.node.op, ConstantOp) and exponent.ndim == 0 else None


def _power_by_squaring(x: Symbol, count: int) -> Symbol:
    if count < 2:
        return x if count else filled_like(x, 1)
    half = _power_by_squaring(x * x, count // 2)
    return half * x if count % 2 else half


class Power(ShapePreserving, kind="power"):
    operands = "number"

    def expand(self, x: Symbol, exponent: Symbol) -> Symbol:
        if x.dtype.kind == "f":
            return FloatPower()(x, exponent)
        broadcast_shapes(x.shape, exponent.shape)
        reason = "an integer cannot be raised to the negative integer {}; cast one of them to a float"
        if isinstance(exponent.node.op, ConstantOp):
            if (lowest := exponent.node.op.value.min(initial=0)) < 0:
                raise BadArgument(reason.format(lowest))
        else:
            tracer().check(exponent < 0, exponent, reason)
        if (value := _constant_exponent(exponent)) is not None:
            return _power_by_squaring(x, int(value))
        # Pow computes in float64, which loses digits. With an exponent above 63, all but 0, 1 and -1 overflow.
        exponent = where(exponent > 63, 62 + exponent % 2, exponent)
        result = where(exponent % 2 == 1, x, 1)
        for _ in range(5):
            x, exponent = x * x, exponent // 2
            result = where(exponent % 2 == 1, result * x, result)
        return result


class FloatPower(Composite):
    """x ** exponent for floats. Small constant exponents become multiplications and square roots."""

    numpy, arity = np.power, 2

    def simplify(self, x: Symbol, exponent: Symbol) -> Symbol | None:
        return x if _constant_exponent(exponent) == 1 else None

    def expand(self, x: Symbol, exponent: Symbol) -> Symbol:
        value = _constant_exponent(exponent)
        if value is None or not (abs(value) in (0.5, 1.5) or abs(value) in range(_MAX_UNROLLED_POWER + 1)):
            return Pow()(x, exponent)
        magnitude = abs(value)
        y = sqrt(x) if magnitude == 0.5 else x * sqrt(x) if magnitude == 1.5 else _power_by_squaring(x, int(magnitude))
        return 1 / y if value < 0 else y

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, exponent: Symbol) -> list[Symbol | None]:
        if (value := _constant_exponent(exponent)) is not None:
            return [cotangent * (exponent * x ** (exponent - 1)) if value else None]
        # x ** 0 and 0 ** exponent are constant, but the formulas would multiply 0 by infinity.
        base = where((x == 0) & (exponent == 0), 1, x)
        return [cotangent * (exponent * base ** (exponent - 1)), cotangent * (y * log(where(x == 0, 1, x)))]


class Square(ShapePreserving, kind="square"):
    operands = "number"

    def expand(self, x: Symbol) -> Symbol:
        return x**2


class Reciprocal(ShapePreserving, kind="reciprocal"):
    operands = "float"

    def expand(self, x: Symbol) -> Symbol:
        return 1 / x


@function
def exp(x: Operand, *, name: str | None = None) -> Symbol:
    """e to the power x."""
    return Exp()(x, name=name)


@function
def log(x: Operand, base: Operand | None = None, *, name: str | None = None) -> Symbol:
    """The natural logarithm, or the logarithm to `base`, which may be a symbol.

    Example:
        >>> fei.evaluate(lambda x: sym.log(x, base=2))(np.array([1.0, 8.0]))
        array([0., 3.])
    """
    if base is None:
        return Log()(x, name=name)
    if isinstance(base, int | float | np.number):
        require(check_number(base, "base") > 0 and base != 1, f"base must be positive and not 1, but it is {base}.")
        if base in (2, 10):
            return (Log2 if base == 2 else Log10)()(x, name=name)
    return LogToBase()(x, base, name=name)


@function
def sqrt(x: Operand, *, name: str | None = None) -> Symbol:
    """The square root."""
    return Sqrt()(x, name=name)


@function
def expm1(x: Operand, *, name: str | None = None) -> Symbol:
    """exp(x) - 1, accurate near 0."""
    return Expm1()(x, name=name)


@function
def log1p(x: Operand, *, name: str | None = None) -> Symbol:
    """log(1 + x), accurate near 0."""
    return Log1p()(x, name=name)


@function
def log2(x: Operand, *, name: str | None = None) -> Symbol:
    """The logarithm to base 2."""
    return Log2()(x, name=name)


@function
def log10(x: Operand, *, name: str | None = None) -> Symbol:
    """The logarithm to base 10."""
    return Log10()(x, name=name)


@function
def power(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a ** b. Two integers give an integer, and then b may not be negative."""
    return Power()(a, b, name=name)


@function
def square(x: Operand, *, name: str | None = None) -> Symbol:
    """x * x."""
    return Square()(x, name=name)


@function
def reciprocal(x: Operand, *, name: str | None = None) -> Symbol:
    """1 / x, which is a float even for integers."""
    return Reciprocal()(x, name=name)
