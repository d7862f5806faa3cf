"""Algebraic rewrites that reduce the number of passes over memory."""

import functools
import operator
from collections.abc import Sequence

from fei.graph.core import Op, Symbol, lift
from fei.graph.types import FLOAT32
from fei.ops.base.reshape import Reshape
from fei.ops.base.size import length, product
from fei.ops.math.arithmetic import Multiply, maximum
from fei.ops.math.reduction import ReduceSum
from fei.ops.nn.normalization import Standardize
from fei.ops.tensor.slicing import slice_axis

_SAMPLE = 16  # the fraction of the batch, 1 in this many, that estimates its mean


def simplify(op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...] | None:
    """A cheaper equivalent of an operator, or None."""
    if isinstance(op, ReduceSum) and inputs[0].dtype == FLOAT32:
        return _factor_out_of_sum(op, inputs[0])
    if isinstance(op, Standardize) and inputs[0].dtype == FLOAT32 and 0 in op.axes and inputs[0].ndim > 2:
        return _standardize_in_one_pass(op, inputs[0])
    return None


def _factor_out_of_sum(op: ReduceSum, x: Symbol) -> tuple[Symbol] | None:
    """Moves factors that are constant along the reduced axes out of a sum.

    A batch norm's gradient needs sum(dy * gamma), and beta's gradient already computes sum(dy).
    """
    axes = [axis - x.ndim for axis in op.axes(x)]
    factors = [x]
    for _ in range(2):
        factors = [part for y in factors for part in (y.node.inputs if type(y.node.op) is Multiply else [y])]
    is_invariant = [y.ndim > 0 and all(-axis > y.ndim or y.shape[axis] == 1 for axis in axes) for y in factors]
    if not any(is_invariant) or all(is_invariant):
        return None
    varying = [y for y, invariant in zip(factors, is_invariant, strict=True) if not invariant]
    inside = functools.reduce(operator.mul, varying)
    if inside.shape != x.shape:
        return None
    outside = [y for y, invariant in zip(factors, is_invariant, strict=True) if invariant]
    total = functools.reduce(operator.mul, outside, ReduceSum(op.axes(x), keepdims=True)(inside))
    return (Reshape()(total, *map(lift, op.infer(x).shape)),)


def _standardize_in_one_pass(op: Standardize, x: Symbol) -> tuple[Symbol, ...]:
    """Computes mean and variance in one pass, as moments about the mean of the first samples (shifted data).

    Moments about zero could cancel catastrophically. This shift is at most four standard deviations from the mean.
    """
    shift = op.mean(slice_axis(x, 0, 0, (length(x, 0) + (_SAMPLE - 1)) // _SAMPLE))
    sums = [power.sum(op.axes, keepdims=True) for power in (x - shift, (x - shift) * (x - shift))]
    offset, square = (total / product([length(x, axis) for axis in op.axes]) for total in sums)
    mean, variance = shift + offset, maximum(square - offset * offset, 0)
    return (x - mean) * op.scale(variance), mean, variance
