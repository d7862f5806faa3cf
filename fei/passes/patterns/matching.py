"""Helpers for matching patterns in a traced graph."""

from collections.abc import Sequence

from fei.graph.core import ConstantOp, Op, Symbol
from fei.ops.math.arithmetic import Divide, Multiply

_MAX_FACTORS = 3
_MAX_SCALE = 1e4  # moving a more extreme one could change what overflows


def inputs_of(y: Symbol, kind: type[Op]) -> Sequence[Symbol]:
    """The inputs that made y, or none if another operator did."""
    return y.node.inputs if type(y.node.op) is kind else ()


def commuted_inputs(y: Symbol, kind: type[Op]) -> list[tuple[Symbol, Symbol]]:
    """The two inputs of a commutative operator, in both orders."""
    parts = inputs_of(y, kind)
    return [(parts[0], parts[1]), (parts[1], parts[0])] if parts else []


def scalar_value(x: Symbol) -> float | None:
    """The value of a constant with one element."""
    return float(x.node.op.value.item()) if isinstance(x.node.op, ConstantOp) and x.node.op.value.size == 1 else None


def without_scale(y: Symbol) -> tuple[float, Symbol]:
    """Factor y into a scalar constant and a symbol of the same shape."""
    scale = 1.0
    for _ in range(_MAX_FACTORS):
        quotient = inputs_of(y, Divide)
        for x, factor in [(quotient[0], quotient[1])] if quotient else commuted_inputs(y, Multiply):
            number = scalar_value(factor)
            if number and 1 / _MAX_SCALE <= abs(number) <= _MAX_SCALE and x.shape == y.shape:
                scale, y = scale / number if quotient else scale * number, x
                break
    return scale, y
