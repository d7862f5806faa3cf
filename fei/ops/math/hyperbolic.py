"""Hyperbolic functions and their inverses."""

import math

import numpy as np

from fei.graph.core import Operand, Symbol, function
from fei.ops.base.elementwise import Elementwise
from fei.ops.math.composite import Composite, with_sign_of
from fei.ops.math.exponential import exp, expm1, log, log1p, sqrt
from fei.ops.math.logic import where

# From here on, exp(-x) is lost beside exp(x), and 1 beside x * x.
_FAR, _HUGE = 20, 2.0**28


def _half_exp(size: Symbol) -> Symbol:
    """exp(size) / 2, which is still finite just after exp(size) overflows."""
    root = exp(size * 0.5)
    return root * 0.5 * root


class Sinh(Composite, kind="sinh"):
    numpy = np.sinh

    def expand(self, x: Symbol) -> Symbol:
        size = abs(x)
        u = expm1(size)
        return with_sign_of(x, where(size < _FAR, (u + u / (u + 1)) * 0.5, _half_exp(size)))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * cosh(x)


class Cosh(Composite, kind="cosh"):
    numpy = np.cosh

    def expand(self, x: Symbol) -> Symbol:
        size = abs(x)
        return where(size < _FAR, (exp(size) + 1 / exp(size)) * 0.5, _half_exp(size))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * sinh(x)


class Arcsinh(Composite, kind="arcsinh"):
    numpy = np.arcsinh

    def expand(self, x: Symbol) -> Symbol:
        size = abs(x)
        near = log1p(size + x * x / (1 + sqrt(1 + x * x)))
        return with_sign_of(x, where(size < _HUGE, near, log(size) + math.log(2)))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head / where(abs(x) < _HUGE, sqrt(1 + x * x), abs(x))


class Arccosh(Composite, kind="arccosh"):
    numpy = np.arccosh

    def expand(self, x: Symbol) -> Symbol:
        return where(x < _HUGE, log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head / (sqrt(x - 1) * sqrt(x + 1))


class Arctanh(Composite, kind="arctanh"):
    numpy = np.arctanh

    def expand(self, x: Symbol) -> Symbol:
        return with_sign_of(x, 0.5 * log1p(2 * abs(x) / (1 - abs(x))))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head / ((1 - x) * (1 + x))


class Tanh(Elementwise, kind="tanh"):
    onnx, numpy = "Tanh", np.tanh

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * (1 - y * y)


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
    """The inverse of cosh, for x from 1 up."""
    return Arccosh()(x, name=name)


@function
def arctanh(x: Operand, *, name: str | None = None) -> Symbol:
    """The inverse of tanh, for x from -1 to 1."""
    return Arctanh()(x, name=name)


@function
def tanh(x: Operand, *, name: str | None = None) -> Symbol:
    """The hyperbolic tangent."""
    return Tanh()(x, name=name)
