"""Comparisons, logic and Where. A comparison of unknown lengths folds if every length would give the same answer."""

import operator

import numpy as np

from fei.formats.from_onnx.converters.arithmetic import narrowed, ordered
from fei.formats.from_onnx.converters.legacy import aligned
from fei.formats.from_onnx.converters.registry import Call, converts
from fei.formats.from_onnx.converters.shape_tensors import at_least_zero, each_element
from fei.graph.core import Symbol, lift
from fei.graph.types import BOOL
from fei.ops.base.size import dim_of
from fei.ops.math import logic

_ORDERS = {"Greater": operator.gt, "GreaterOrEqual": operator.ge, "Less": operator.lt, "LessOrEqual": operator.le}
_CONNECTIVES = {"And": logic.logical_and, "Or": logic.logical_or, "Xor": logic.logical_xor}


def _possible_signs(a: Symbol, b: Symbol) -> set[int]:
    """The signs that a - b can have."""
    if isinstance(difference := dim_of(a - b), int):
        return {int(np.sign(difference))}
    signs = {-1, 0, 1}
    for high, low, sign in ((a, b, 1), (b, a, -1)):
        if at_least_zero(high - low - 1) or (at_least_zero(high) and at_least_zero(-1 - low)):
            return {sign}
        if at_least_zero(high - low):
            signs.discard(-sign)
    return signs


@converts("Equal", *_ORDERS)
def compare(call: Call, a: Symbol, b: Symbol) -> Symbol:
    relation, b = _ORDERS.get(call.op_type, operator.eq), aligned(call, a, b)

    def of_sizes(a: Symbol, b: Symbol) -> Symbol:
        answers = {relation(sign, 0) for sign in _possible_signs(a, b)}
        return lift(answers.pop() if len(answers) == 1 else relation(a, b))

    return lift(relation(a, b)) if a.dtype == BOOL else each_element(of_sizes, relation, ordered(a), ordered(b))


@converts(*_CONNECTIVES)
def connect(call: Call, a: Symbol, b: Symbol) -> Symbol:
    return each_element(_CONNECTIVES[call.op_type], _CONNECTIVES[call.op_type], a, aligned(call, a, b))


@converts("Not")
def negate(call: Call, x: Symbol) -> Symbol:
    return each_element(logic.logical_not, logic.logical_not, x)


def _choose_size(condition: Symbol, yes: Symbol, no: Symbol) -> Symbol:
    return logic.where(condition, yes, no) if condition.value is None else yes if condition.value else no


@converts("Where")
def where(call: Call, condition: Symbol, yes: Symbol, no: Symbol) -> Symbol:
    return narrowed(each_element(_choose_size, logic.where, condition, yes, no), yes)


@converts("IsNaN")
def is_nan(call: Call, x: Symbol) -> Symbol:
    return logic.isnan(x)


@converts("IsInf")
def is_infinite(call: Call, x: Symbol) -> Symbol:
    positive, negative = bool(call.get("detect_positive", 1)), bool(call.get("detect_negative", 1))
    return ((x == np.inf) & positive) | ((x == -np.inf) & negative)
