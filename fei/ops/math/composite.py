"""What the functions that are built from simpler ones share."""

from collections.abc import Sequence

from fei.graph.core import Symbol
from fei.ops.base.elementwise import Elementwise
from fei.ops.math.logic import where


class Composite(Elementwise):
    """A function that always runs as its expansion, and is differentiated by its own rule.

    The expansion may therefore compute NaN in a branch that `where` drops: no gradient ever passes through it.
    """

    def can_emit(self, *inputs: Symbol) -> bool:
        return False


def polynomial(x: Symbol, coefficients: Sequence[float]) -> Symbol:
    """Horner's rule, with the highest power first."""
    total = x * coefficients[0] + coefficients[1]
    for each in coefficients[2:]:
        total = total * x + each
    return total


def with_sign_of(x: Symbol, size: Symbol) -> Symbol:
    """An odd function of x, given its value at |x|."""
    return where(x < 0, -size, size)
