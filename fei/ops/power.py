"""Powers. The runtime's Pow is slow, so the usual exponents become products and roots."""

import numpy as np

from fei.errors import BadArgument
from fei.graph.core import Operand, Symbol
from fei.graph.op import Constant, function, tracer
from fei.graph.types import broadcast_shapes
from fei.ops.base.elementwise import KeepsShape
from fei.ops.base.reshape import filled_like
from fei.ops.math.composite import Composite
from fei.ops.math.exponential import Pow, log, sqrt
from fei.ops.math.logic import where

# Each product adds a rounding error, so larger powers of floats are left to Pow.
_MOST_FACTORS = 8


def _fixed(exponent: Symbol) -> float | None:
    """The exponent, if it is one constant."""
    return exponent.node.op.value.item() if isinstance(exponent.node.op, Constant) and exponent.ndim == 0 else None


def _by_squaring(x: Symbol, count: int) -> Symbol:
    if count < 2:
        return x if count else filled_like(x, 1)
    half = _by_squaring(x * x, count // 2)
    return half * x if count % 2 else half


class Power(KeepsShape, kind="power"):
    operands = "number"

    def expand(self, x: Symbol, exponent: Symbol) -> Symbol:
        if x.dtype.kind == "f":
            return FloatPower()(x, exponent)
        broadcast_shapes(x.shape, exponent.shape)
        reason = "an integer cannot be raised to the negative integer {}; cast one of them to a float"
        if isinstance(exponent.node.op, Constant):
            if (least := exponent.node.op.value.min(initial=0)) < 0:
                raise BadArgument(reason.format(least))
        else:
            tracer().check(exponent < 0, exponent, reason)
        if (fixed := _fixed(exponent)) is not None:
            return _by_squaring(x, int(fixed))
        # Pow goes through float64, which drops digits. Past six bits only 0 and 1 and -1 do not overflow.
        exponent = where(exponent > 63, 62 + exponent % 2, exponent)
        result = where(exponent % 2 == 1, x, 1)
        for _ in range(5):
            x, exponent = x * x, exponent // 2
            result = where(exponent % 2 == 1, result * x, result)
        return result


class FloatPower(Composite):
    numpy, arity = np.power, 2

    def simplify(self, x: Symbol, exponent: Symbol) -> Symbol | None:
        return x if _fixed(exponent) == 1 else None

    def expand(self, x: Symbol, exponent: Symbol) -> Symbol:
        fixed = _fixed(exponent)
        if fixed is None or not (abs(fixed) in (0.5, 1.5) or abs(fixed) in range(_MOST_FACTORS + 1)):
            return Pow()(x, exponent)
        size = abs(fixed)
        y = sqrt(x) if size == 0.5 else x * sqrt(x) if size == 1.5 else _by_squaring(x, int(size))
        return 1 / y if fixed < 0 else y

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, exponent: Symbol) -> list[Symbol | None]:
        if (fixed := _fixed(exponent)) is not None:
            return [head * (exponent * x ** (exponent - 1)) if fixed else None]
        # x ** 0 and 0 ** exponent are flat, but their formulas would multiply 0 by infinity.
        base = where((x == 0) & (exponent == 0), 1, x)
        return [head * (exponent * base ** (exponent - 1)), head * (y * log(where(x == 0, 1, x)))]


class Square(KeepsShape, kind="square"):
    operands = "number"

    def expand(self, x: Symbol) -> Symbol:
        return x**2


class Reciprocal(KeepsShape, kind="reciprocal"):
    operands = "float"

    def expand(self, x: Symbol) -> Symbol:
        return 1 / x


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
