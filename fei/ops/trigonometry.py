"""Sine, cosine and tangent, and tanh."""

import numpy as np

from fei.graph.core import Operand, Symbol
from fei.graph.op import function
from fei.ops.base.elementwise import Elementwise
from fei.ops.math.arithmetic import floor, round
from fei.ops.math.composite import Composite
from fei.ops.math.logic import where

# Pieces that add up to pi. All but the last have 24 bits, so that their products with whole numbers are exact.
_PI = (3.141592502593994, 1.5099578831723193e-07, 1.078060505991553e-14, 6.564006831615826e-22, 2.5413117520279757e-29)


class RuntimeSin(Elementwise):
    onnx, numpy = "Sin", np.sin


class RuntimeCos(Elementwise):
    onnx, numpy = "Cos", np.cos


def _wave(x: Symbol, phase: float, far: Symbol) -> Symbol:
    """sin(x + phase * pi) in float64, where the runtime loses every digit near any zero but the first.

    So x is measured from the nearest zero. Past 1e14 the runtime is exact, and `far` is its answer.
    """
    half_turns = round(x / np.pi + phase)
    high = round(half_turns * 2.0**-24) * 2.0**24
    low = (half_turns - high) - phase
    rest = x
    for piece in _PI:
        rest = (rest - high * piece) - low * piece
    is_even = floor(half_turns * 0.5) == half_turns * 0.5
    return where(abs(x) < 1.1e14, RuntimeSin()(where(is_even, rest, -rest)), far)


class Sin(Elementwise, kind="sin"):
    onnx, numpy = "Sin", np.sin
    emits_float64 = False

    def expand(self, x: Symbol) -> Symbol:
        return _wave(x, 0, RuntimeSin()(x))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * cos(x)


class Cos(Elementwise, kind="cos"):
    onnx, numpy = "Cos", np.cos
    emits_float64 = False

    def expand(self, x: Symbol) -> Symbol:
        return _wave(x, 0.5, RuntimeCos()(x))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -head * sin(x)


class Tan(Composite, kind="tan"):
    numpy = np.tan

    def expand(self, x: Symbol) -> Symbol:
        return sin(x) / cos(x)  # the runtime has no Tan in float64 or for CUDA

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * (1 + y * y)


class Tanh(Elementwise, kind="tanh"):
    onnx, numpy = "Tanh", np.tanh

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * (1 - y * y)


@function
def sin(x: Operand, *, name: str | None = None) -> Symbol:
    """The sine of radians."""
    return Sin()(x, name=name)


@function
def cos(x: Operand, *, name: str | None = None) -> Symbol:
    """The cosine of radians."""
    return Cos()(x, name=name)


@function
def tan(x: Operand, *, name: str | None = None) -> Symbol:
    """The tangent of radians."""
    return Tan()(x, name=name)


@function
def tanh(x: Operand, *, name: str | None = None) -> Symbol:
    """The hyperbolic tangent."""
    return Tanh()(x, name=name)
