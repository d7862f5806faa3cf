"""Equal formulas that take fewer passes over memory."""

import functools
import math
import operator
from collections.abc import Sequence

from fei.backend.cpu.registry import shape_of
from fei.graph.core import Op, Symbol
from fei.graph.types import FLOAT32, static_shape
from fei.ops.base.reshape import reshape
from fei.ops.math.arithmetic import Multiply, maximum
from fei.ops.math.reduction import ReduceSum
from fei.ops.nn.normalization import Standardize
from fei.ops.tensor.slicing import slice_axis

_SAMPLE = 16  # one row in this many gives the first guess at a batch's mean


def rewritten(op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...] | None:
    """The outputs of an operator on tensors of known sizes, if there is a better way to them."""
    if isinstance(op, ReduceSum) and inputs[0].dtype == FLOAT32:
        return _sum_with_factors_outside(op, inputs[0])
    if isinstance(op, Standardize) and inputs[0].dtype == FLOAT32 and 0 in op.axes and inputs[0].ndim > 2:
        return _standardize_in_one_pass(op, inputs[0])
    return None


def _sum_with_factors_outside(op: ReduceSum, x: Symbol) -> tuple[Symbol] | None:
    """The gradient of a batch norm needs sum(head * gamma), and that of its beta has sum(head) already."""
    axes = [axis - x.ndim for axis in op.axes(x)]
    factors = [x]
    for _ in range(2):
        factors = [
            part for each in factors for part in (each.node.inputs if type(each.node.op) is Multiply else [each])
        ]
    is_level = [each.ndim > 0 and all(-axis > each.ndim or each.shape[axis] == 1 for axis in axes) for each in factors]
    if not any(is_level) or all(is_level):
        return None
    inside = functools.reduce(operator.mul, [each for each, level in zip(factors, is_level, strict=True) if not level])
    if inside.shape != x.shape:
        return None
    outside = [each for each, level in zip(factors, is_level, strict=True) if level]
    total = functools.reduce(operator.mul, outside, ReduceSum(op.axes(x), keepdims=True)(inside))
    return (reshape(total, static_shape(op.infer(x).shape)),)


def _standardize_in_one_pass(op: Standardize, x: Symbol) -> tuple[Symbol, ...]:
    """Both moments are taken about the mean of the first rows.

    About zero, their difference could cancel to nothing. This guess cannot be more than four deviations off.
    """
    guess = op.mean(slice_axis(x, 0, 0, -(-shape_of(x)[0] // _SAMPLE)))
    sums = [each.sum(op.axes, keepdims=True) for each in (x - guess, (x - guess) * (x - guess))]
    offset, square = (each / math.prod(shape_of(x)[axis] for axis in op.axes) for each in sums)
    centre, variance = guess + offset, maximum(square - offset * offset, 0)
    return (x - centre) * op.scale(variance), centre, variance
