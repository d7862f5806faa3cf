"""The error function and the normal CDF. ONNX Runtime has no float64 Erf, so float64 uses polynomial approximations."""

import math

import numpy as np

from fei.graph.core import Operand, Symbol, function
from fei.graph.types import FLOAT64
from fei.ops.base.elementwise import Elementwise
from fei.ops.math.arithmetic import minimum
from fei.ops.math.composite import Composite, polynomial, with_sign_of
from fei.ops.math.exponential import exp
from fei.ops.math.logic import where

# A Chebyshev fit of erf(x) / x in x * x, for |x| up to 1.
_NEAR_ZERO = (
    -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07, 1.6447424703317362e-06,
    -1.492473690741966e-05, 0.00012055294904839707, -0.0008548325975389692, 0.0052239776071164225,
    -0.02686617064323777, 0.11283791670945006, -0.37612638903183543, 1.1283791670955126,
)  # fmt: skip
# A fit of erfc(x) exp(x * x) (1 + 2 x) in (x - 4) / (x + 4), for x from 0 to 28, where erfc underflows.
_TAIL = (
    -8.906208663934622e-09, -9.456271524915692e-09, 1.0181247475149971e-07, 5.883230632914435e-08,
    -8.187662562915786e-07, 3.0994402010831546e-07, 5.706827475068264e-06, -1.1232086023404734e-05,
    -2.4398609353512906e-05, 0.00015062567141369432, -0.00019925669640425623, -0.0007577743061693371,
    0.005031969952329153, -0.016197733895959854, 0.03716751554242076, -0.06633036582729279,
    0.09373283499798463, -0.10103906603558063, 0.06809705425470212, 0.015379652102606133,
    -0.13962111684056255, 1.2329951186255526,
)  # fmt: skip


def _erfc(x: Symbol) -> Symbol:
    """The complementary error function, 1 - erf(x), for x >= 0."""
    x = minimum(x, 28)
    return polynomial((x - 4) / (x + 4), _TAIL) / (1 + 2 * x) * exp(-x * x)


class Erf(Elementwise, kind="erf"):
    onnx, numpy = "Erf", np.vectorize(math.erf, otypes=[float])
    emits_float64 = False

    def expand(self, x: Symbol) -> Symbol:
        return where(abs(x) < 1, x * polynomial(x * x, _NEAR_ZERO), with_sign_of(x, 1 - _erfc(abs(x))))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * (2 / math.sqrt(math.pi) * exp(-x * x))


class NormalCdf(Composite):
    """The cumulative distribution function of the standard normal distribution."""

    numpy = np.vectorize(lambda x: math.erfc(-x * math.sqrt(0.5)) / 2, otypes=[float])

    def expand(self, x: Symbol) -> Symbol:
        if x.dtype != FLOAT64:
            return 0.5 + 0.5 * erf(x * math.sqrt(0.5))
        tail = 0.5 * _erfc(abs(x) * math.sqrt(0.5))
        return where(x < 0, tail, 1 - tail)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * normal_density(x)


def normal_density(x: Symbol) -> Symbol:
    """The probability density of the standard normal distribution."""
    return exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


@function
def erf(x: Operand, *, name: str | None = None) -> Symbol:
    """The error function: 2 / √π times the integral of exp(-t²) from 0 to x.

    Example:
        >>> fei.evaluate(sym.erf)(np.array([0.0, 1.0])).round(3)
        array([0.   , 0.843])
    """
    return Erf()(x, name=name)
