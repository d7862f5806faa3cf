"""Pattern fusion: replaces decomposed attention, layer norm and GELU, as exporters write them, with fused operators.

The fused operators have cheaper gradients and faster kernels. Each rule matches backward from the last node of its
pattern, and returns a symbol of equal value. The matched nodes stay in the graph if anything else uses them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Polynomial

from fei.graph.core import Op, Symbol
from fei.graph.tracer import Tracer, keep_primitives
from fei.graph.types import FLOAT32, DType, element_count
from fei.ops.math.arithmetic import Add, Divide, Multiply, Subtract
from fei.ops.math.exponential import FloatPower, Sqrt
from fei.ops.math.hyperbolic import Tanh
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import ReduceSum
from fei.ops.math.special import Erf
from fei.ops.nn.activation import Gelu
from fei.ops.nn.attention import AttentionBase
from fei.ops.nn.normalization import Standardize
from fei.passes.patterns.attention import as_attention
from fei.passes.patterns.matching import commuted_inputs, inputs_of, scalar_value, without_scale

# For each GELU, the function inside it, and the coefficients of that function's argument as a polynomial in x.
_GELUS = {
    "none": (Erf, [0, math.sqrt(0.5)]),
    "tanh": (Tanh, [0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)]),
}


class PatternFuser(Tracer):
    """A tracer that fuses each pattern as its last node is applied, before differentiation."""

    def __init__(self, *, train: bool = False, float_type: DType = FLOAT32, checked: bool = False) -> None:
        super().__init__(_keep, train=train, float_type=float_type, checked=checked)
        self._is_replacing = False  # a replacement that is not kept whole expands into its own pattern again

    def apply(self, op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...]:
        outputs = super().apply(op, inputs)
        for rule in () if self._is_replacing else _RULES.get(type(op), ()):
            (y,) = outputs
            self._is_replacing = True
            try:
                found = rule(y) if y.dtype.kind == "f" else None
            finally:
                self._is_replacing = False
            if found is not None and found.shape == y.shape:
                return (found,)
        return outputs


def _keep(op: Op, inputs: Sequence[Symbol]) -> bool:
    return isinstance(op, AttentionBase) or keep_primitives(op, inputs)


def _as_standardized(y: Symbol) -> Symbol | None:
    """d / sqrt(mean(d * d) + eps), where d = x - mean(x)."""
    for centred, square in _over_root(y):
        for variance, eps in commuted_inputs(square, Add):
            if (number := scalar_value(eps)) is None or not (parts := inputs_of(centred, Subtract)):
                continue
            x, centre, spread = parts[0], _mean(parts[1]), _mean(variance)
            if (
                centre
                and spread
                and centre[0] is x
                and centre[1] == spread[1]
                and _is_polynomial(spread[0], centred, [0, 0, 1])
            ):
                return Standardize(centre[1], number)(x)
    return None


def _over_root(y: Symbol) -> list[tuple[Symbol, Symbol]]:
    """Each (a, b) for which y is a / sqrt(b)."""
    if parts := inputs_of(y, Divide):
        return [(parts[0], square) for square in inputs_of(parts[1], Sqrt)]
    found = []
    for a, factor in commuted_inputs(y, Multiply):
        if (parts := inputs_of(factor, Divide)) and scalar_value(parts[0]) == 1:
            found += [(a, square) for square in inputs_of(parts[1], Sqrt)]
        elif (parts := inputs_of(factor, FloatPower)) and scalar_value(parts[1]) == -0.5:
            found.append((a, parts[0]))
    return found


def _mean(y: Symbol) -> tuple[Symbol, tuple[int, ...]] | None:
    """What y is the mean of, and over which axes, if it keeps them."""
    if (parts := inputs_of(y, Divide)) and isinstance(op := parts[0].node.op, ReduceSum) and op.keepdims:
        (x,) = parts[0].node.inputs
        if op.axes(x) and scalar_value(parts[1]) == element_count(x.shape[axis] for axis in op.axes(x)):
            return x, op.axes(x)
    return None


def _as_gelu(y: Symbol) -> Symbol | None:
    """x * (1 + f(polynomial in x)) / 2, with the half in any place."""
    outer, product = without_scale(y)
    for left, right in commuted_inputs(product, Multiply):
        (first, x), (second, gate) = without_scale(left), without_scale(right)
        for one, curve in commuted_inputs(gate, Add):
            if scalar_value(one) == 1 and outer * first * second == 0.5:
                for approximate, (kind, coefficients) in _GELUS.items():
                    if any(_is_polynomial(argument, x, coefficients) for argument in inputs_of(curve, kind)):
                        return Gelu(approximate)(x)
    return None


def _is_polynomial(y: Symbol, x: Symbol, coefficients: Sequence[float]) -> bool:
    """Whether y is a given polynomial in x, to the precision of its dtype."""
    found = _polynomial(y, x, depth=6)
    if found is None or len(found.coef) != len(coefficients):
        return False
    return np.allclose(found.coef, coefficients, rtol=2 * np.finfo(x.dtype).eps, atol=0)


def _polynomial(y: Symbol, x: Symbol, depth: int) -> Polynomial | None:
    if y is x:
        return Polynomial([0, 1])
    if (number := scalar_value(y)) is not None:
        return Polynomial([number]) if math.isfinite(number) else None
    kind = type(y.node.op)
    if not depth or kind not in (Add, Multiply, Divide, FloatPower):
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in y.node.inputs)
    if a is None or b is None or a.degree() + b.degree() > 6:
        return None
    if kind in (Add, Multiply):
        return a + b if kind is Add else a * b
    number = scalar_value(y.node.inputs[1])
    if kind is Divide:
        return a / number if number else None
    return a ** int(number) if number in (2, 3) else None


_RULES: dict[type[Op], list[Callable[[Symbol], Symbol | None]]] = {
    Gemm: [as_attention],
    Multiply: [_as_standardized, _as_gelu],
    Divide: [_as_standardized, _as_gelu],
}
