"""Hyperbolic functions and their inverses."""

import math

import numpy as np

from fei.graph.core import Operand, Symbol, function
from fei.ops.base.elementwise import Elementwise
from fei.ops.math.composite import Composite, with_sign_of
from fei.ops.math.exponential import exp, expm1, log, log1p, sqrt
from fei.ops.math.logic import where

# Above _LARGE, exp(-x) is negligible beside exp(x). Above _HUGE, 1 is negligible beside x * x.
_LARGE, _HUGE = 20, 2.0**28


def _half_exp(magnitude: Symbol) -> Symbol:
    """exp(magnitude) / 2, computed so that it is still finite just after exp(magnitude) overflows."""
    root = exp(magnitude * 0.5)
    return root * 0.5 * root


class Sinh(Composite, kind="sinh"):
    numpy = np.sinh

    def expand(self, x: Symbol) -> Symbol:
        magnitude = abs(x)
        u = expm1(magnitude)
        return with_sign_of(x, where(magnitude < _LARGE, (u + u / (u + 1)) * 0.5, _half_exp(magnitude)))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * cosh(x)


class Cosh(Composite, kind="cosh"):
    numpy = np.cosh

    def expand(self, x: Symbol) -> Symbol:
        magnitude = abs(x)
        return where(magnitude < _LARGE, (exp(magnitude) + 1 / exp(magnitude)) * 0.5, _half_exp(magnitude))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * sinh(x)


class Arcsinh(Composite, kind="arcsinh"):
    numpy = np.arcsinh

    def expand(self, x: Symbol) -> Symbol:
        magnitude = abs(x)
        near = log1p(magnitude + x * x / (1 + sqrt(1 + x * x)))
        return with_sign_of(x, where(magnitude < _HUGE, near, log(magnitude) + math.log(2)))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / where(abs(x) < _HUGE, sqrt(1 + x * x), abs(x))


class Arccosh(Composite, kind="arccosh"):
    numpy = np.arccosh

    def expand(self, x: Symbol) -> Symbol:
        return where(x < _HUGE, log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / (sqrt(x - 1) * sqrt(x + 1))


class Arctanh(Composite, kind="arctanh"):
    numpy = np.arctanh

    def expand(self, x: Symbol) -> Symbol:
        return with_sign_of(x, 0.5 * log1p(2 * abs(x) / (1 - abs(x))))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / ((1 - x) * (1 + x))


class Tanh(Elementwise, kind="tanh"):
    onnx, numpy = "Tanh", np.tanh

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * (1 - y * y)


@function
def sinh(x: Operand, *, name: str | None = None) -> Symbol:
    """The hyperbolic sine."""
    return Sinh()(x, name=name)


@function
def cosh(x: Operand, *, name: str | None = None) -> Symbol:
    """The hyperbolic cosine."""
    return Cosh()(x, name=name)


@function
def arcsinh(x: Operand, *, name: str | None = None) -> Symbol:
    """The inverse of sinh."""
    return Arcsinh()(x, name=name)


@function
def arccosh(x: Operand, *, name: str | None = None) -> Symbol:
    """The inverse of cosh, for x >= 1."""
    return Arccosh()(x, name=name)


@function
def arctanh(x: Operand, *, name: str | None = None) -> Symbol:
    """The inverse of tanh, for x from -1 to 1."""
    return Arctanh()(x, name=name)


@function
def tanh(x: Operand, *, name: str | None = None) -> Symbol:
    """The hyperbolic tangent."""
    return Tanh()(x, name=name)
