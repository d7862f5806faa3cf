"""Exponentials, logarithms and roots."""

import math
from typing import ClassVar

import numpy as np

from fei.graph.core import Operand, Symbol
from fei.graph.op import function, require
from fei.graph.validation import number
from fei.ops.base.elementwise import Elementwise, KeepsShape
from fei.ops.math.arithmetic import round
from fei.ops.math.composite import Composite
from fei.ops.math.logic import where


class Exp(Elementwise, kind="exp"):
    onnx, numpy = "Exp", np.exp

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * y


class Log(Elementwise, kind="log"):
    onnx, numpy = "Log", np.log

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head / x


class Sqrt(Elementwise, kind="sqrt"):
    onnx, numpy = "Sqrt", np.sqrt

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * 0.5 / y


class Pow(Elementwise):
    """The runtime's own power, which is slow. `power` avoids it where it can."""

    onnx, numpy, arity = "Pow", np.power, 2


class Expm1(Composite, kind="expm1"):
    numpy = np.expm1

    def expand(self, x: Symbol) -> Symbol:
        # Kahan's trick: dividing by log(u) cancels the error made in rounding exp(x) to u.
        u = exp(x)
        return where(abs(x) > 0.5, u - 1, where(u == 1, x, (u - 1) * (x / log(u))))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * exp(x)


class Log1p(Composite, kind="log1p"):
    numpy = np.log1p

    def expand(self, x: Symbol) -> Symbol:
        # The same trick: x / (u - 1) cancels the error made in rounding 1 + x to u.
        u = 1 + x
        return where((u == 1) | (u == math.inf), x, log(u) * (x / (u - 1)))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head / (1 + x)


class LogToBase(KeepsShape, kind="log_to_base"):
    operands = "float"

    def expand(self, x: Symbol, base: Symbol) -> Symbol:
        return log(x) / log(base)


class FixedLog(Composite):
    """A logarithm that is exact at the powers of its base, so that floor(log10(1000)) is 3."""

    base: ClassVar[int]

    def expand(self, x: Symbol) -> Symbol:
        y = log(x) / math.log(self.base)
        nearest = round(y)
        return where(Pow()(self.base, nearest) == x, nearest, y)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head / math.log(self.base) / x


class Log2(FixedLog, kind="log2"):
    numpy, base = np.log2, 2


class Log10(FixedLog, kind="log10"):
    numpy, base = np.log10, 10


@function
def exp(x: Operand, *, name: str | None = None) -> Symbol:
    """e to the power x."""
    return Exp()(x, name=name)


@function
def log(x: Operand, base: Operand | None = None, *, name: str | None = None) -> Symbol:
    """The logarithm to a base, which may be a symbol. Without one it is the natural logarithm."""
    if base is None:
        return Log()(x, name=name)
    if isinstance(base, int | float | np.number):
        require(number(base, "base") > 0 and base != 1, f"base must be positive and not 1, but it is {base}.")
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
