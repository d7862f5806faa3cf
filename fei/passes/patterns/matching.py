"""Looks at how a traced symbol was made."""

from collections.abc import Sequence

from fei.graph.core import ConstantOp, Op, Symbol
from fei.ops.math.arithmetic import Divide, Multiply

_MOST_FACTORS = 3
_LARGEST_FACTOR = 1e4  # moving a more extreme one could change what overflows


def inputs_of(y: Symbol, kind: type[Op]) -> Sequence[Symbol]:
    """The inputs that made y, or none if another operator did."""
    return y.node.inputs if type(y.node.op) is kind else ()


def either_way(y: Symbol, kind: type[Op]) -> list[tuple[Symbol, Symbol]]:
    """The two inputs of a commutative operator, in both orders."""
    parts = inputs_of(y, kind)
    return [(parts[0], parts[1]), (parts[1], parts[0])] if parts else []


def number_in(x: Symbol) -> float | None:
    """The value of a constant with one element."""
    return float(x.node.op.value.item()) if isinstance(x.node.op, ConstantOp) and x.node.op.value.size == 1 else None


def without_scale(y: Symbol) -> tuple[float, Symbol]:
    """A number and a symbol of the same shape, whose product is y."""
    scale = 1.0
    for _ in range(_MOST_FACTORS):
        quotient = inputs_of(y, Divide)
        for x, factor in [(quotient[0], quotient[1])] if quotient else either_way(y, Multiply):
            number = number_in(factor)
            if number and 1 / _LARGEST_FACTOR <= abs(number) <= _LARGEST_FACTOR and x.shape == y.shape:
                scale, y = scale / number if quotient else scale * number, x
                break
    return scale, y
