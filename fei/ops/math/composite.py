"""The base class and helpers for elementwise functions that are composed of simpler ones."""

from collections.abc import Sequence

from fei.graph.core import Symbol
from fei.ops.base.elementwise import Elementwise
from fei.ops.math.logic import where


class Composite(Elementwise):
    """An elementwise function that always runs as its decomposition, but has its own VJP.

    No gradient passes through the decomposition, so it may compute NaN in a branch that `where` discards.
    """

    def can_emit(self, *inputs: Symbol) -> bool:
        return False


def polynomial(x: Symbol, coefficients: Sequence[float]) -> Symbol:
    """Evaluate a polynomial by Horner's rule. The coefficient of the highest power comes first."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def with_sign_of(x: Symbol, magnitude: Symbol) -> Symbol:
    """An odd function of x, given its value at |x|."""
    return where(x < 0, -magnitude, magnitude)
