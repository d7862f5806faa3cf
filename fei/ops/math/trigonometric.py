"""Trigonometric functions and their inverses.

ONNX Runtime has no inverse functions in float64 or for CUDA, so all of them use one polynomial for arctan.
"""

import math

import numpy as np

from fei.graph.core import Operand, Symbol, function
from fei.graph.types import FLOAT32, FLOAT64
from fei.ops.base.elementwise import Elementwise, cast, stop_gradient
from fei.ops.math.arithmetic import floor, maximum, minimum, round
from fei.ops.math.composite import Composite, polynomial, with_sign_of
from fei.ops.math.exponential import sqrt
from fei.ops.math.logic import where

# Chebyshev fits of (arctan(r) - r) / r ** 3 in r * r, for |r| up to tan(pi / 8).
_ARCTAN_COEFFICIENTS = {
    FLOAT32: (-0.064515973, 0.10743632, -0.14263946, 0.1999954, -0.33333332),
    FLOAT64: (
        -0.019174543572021332, 0.03922974453661223, -0.05085383488842831, 0.058581362519061465,
        -0.06664509989818045, 0.07692183087342026, -0.0909090457366906, 0.11111111015146714,
        -0.1428571428466518, 0.19999999999995513, -0.3333333333333333,
    ),
}  # fmt: skip


# Terms that sum to pi. All but the last have 24 bits, so that their products with integers are exact.
_PI_PARTS = (
    3.141592502593994,
    1.5099578831723193e-07,
    1.078060505991553e-14,
    6.564006831615826e-22,
    2.5413117520279757e-29,
)


def _first_quadrant_angle(opposite: Symbol, adjacent: Symbol | float) -> Symbol:
    """arctan(opposite / adjacent) for non-negative arguments, which may be 0 or infinite."""
    slope = minimum(opposite, adjacent) / maximum(opposite, adjacent)
    slope = where(opposite == adjacent, cast(opposite > 0, slope.dtype), slope)
    is_steep = slope > math.tan(math.pi / 8)
    r = where(is_steep, (slope - 1) / (slope + 1), slope)  # the slope after rotating by -pi / 4
    angle = r + r * (r * r) * polynomial(r * r, _ARCTAN_COEFFICIENTS[r.dtype])
    angle = where(is_steep, angle + math.pi / 4, angle)
    return where(opposite > adjacent, math.pi / 2 - angle, angle)


def _sqrt_one_minus_square(x: Symbol) -> Symbol:
    """sqrt(1 - x * x), accurate near 1."""
    return sqrt((1 - x) * (1 + x))


def _signbit(x: Symbol) -> Symbol:
    """True for negative numbers, including -0.0."""
    return (x < 0) | (1 / x < 0)


class Arcsin(Composite, kind="arcsin"):
    numpy = np.arcsin

    def expand(self, x: Symbol) -> Symbol:
        return with_sign_of(x, _first_quadrant_angle(abs(x), _sqrt_one_minus_square(x)))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / _sqrt_one_minus_square(x)


class Arccos(Composite, kind="arccos"):
    numpy = np.arccos

    def expand(self, x: Symbol) -> Symbol:
        angle = _first_quadrant_angle(_sqrt_one_minus_square(x), abs(x))
        return where(x < 0, math.pi - angle, angle)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -cotangent / _sqrt_one_minus_square(x)


class Arctan(Composite, kind="arctan"):
    numpy = np.arctan

    def expand(self, x: Symbol) -> Symbol:
        return with_sign_of(x, _first_quadrant_angle(abs(x), 1))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent / (1 + x * x)


class Arctan2(Composite, kind="arctan2"):
    numpy, arity = np.arctan2, 2

    def expand(self, y: Symbol, x: Symbol) -> Symbol:
        angle = _first_quadrant_angle(abs(y), abs(x))
        angle = where(_signbit(x), math.pi - angle, angle)
        return where(_signbit(y), -angle, angle)

    def gradient(self, cotangent: Symbol, angle: Symbol, y: Symbol, x: Symbol) -> list[Symbol]:
        # Scaling by the larger coordinate keeps the squares from overflowing or underflowing.
        at_origin = (x == 0) & (y == 0)
        scale = stop_gradient(where(at_origin, 1, maximum(abs(x), abs(y))))
        x, y = x / scale, y / scale
        scaled = cotangent / scale / where(at_origin, math.inf, x * x + y * y)
        return [scaled * x, -scaled * y]


class OnnxSin(Elementwise):
    """ONNX's Sin, without range reduction."""

    onnx, numpy = "Sin", np.sin


class OnnxCos(Elementwise):
    """ONNX's Cos, without range reduction."""

    onnx, numpy = "Cos", np.cos


def _range_reduced_sin(x: Symbol, phase: float, fallback: Symbol) -> Symbol:
    """sin(x + phase * pi) in float64, with Cody-Waite range reduction to the nearest zero.

    ONNX Runtime loses all precision near every zero but the first. Beyond 1e14 it is exact, and its result,
    `fallback`, is used.
    """
    half_turns = round(x / np.pi + phase)
    high = round(half_turns * 2.0**-24) * 2.0**24
    low = (half_turns - high) - phase
    reduced = x
    for part in _PI_PARTS:
        reduced = (reduced - high * part) - low * part
    is_even = floor(half_turns * 0.5) == half_turns * 0.5
    return where(abs(x) < 1.1e14, OnnxSin()(where(is_even, reduced, -reduced)), fallback)


class Sin(OnnxSin, kind="sin"):
    emits_float64 = False

    def expand(self, x: Symbol) -> Symbol:
        return _range_reduced_sin(x, 0, OnnxSin()(x))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * cos(x)


class Cos(OnnxCos, kind="cos"):
    emits_float64 = False

    def expand(self, x: Symbol) -> Symbol:
        return _range_reduced_sin(x, 0.5, OnnxCos()(x))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return -cotangent * sin(x)


class Tan(Composite, kind="tan"):
    numpy = np.tan

    def expand(self, x: Symbol) -> Symbol:
        return sin(x) / cos(x)  # ONNX Runtime has no Tan in float64 or for CUDA

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * (1 + y * y)


@function
def arcsin(x: Operand, *, name: str | None = None) -> Symbol:
    """The angle from -pi / 2 to pi / 2 whose sine is x."""
    return Arcsin()(x, name=name)


@function
def arccos(x: Operand, *, name: str | None = None) -> Symbol:
    """The angle from 0 to pi whose cosine is x."""
    return Arccos()(x, name=name)


@function
def arctan(x: Operand, *, name: str | None = None) -> Symbol:
    """The angle from -pi / 2 to pi / 2 whose tangent is x."""
    return Arctan()(x, name=name)


@function
def arctan2(y: Operand, x: Operand, *, name: str | None = None) -> Symbol:
    """The angle of the point (x, y), from -pi to pi. Its gradient at the origin is 0."""
    return Arctan2()(y, x, name=name)


@function
def sin(x: Operand, *, name: str | None = None) -> Symbol:
    """The sine of x, in radians."""
    return Sin()(x, name=name)


@function
def cos(x: Operand, *, name: str | None = None) -> Symbol:
    """The cosine of x, in radians."""
    return Cos()(x, name=name)


@function
def tan(x: Operand, *, name: str | None = None) -> Symbol:
    """The tangent of x, in radians."""
    return Tan()(x, name=name)
