"""Comparisons, logic and Where. A comparison of symbolic sizes is folded if its result is the same for all sizes."""

import operator

import numpy as np

from fei.formats.from_onnx.converters.arithmetic import cast_back, sort_key
from fei.formats.from_onnx.converters.legacy import aligned
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.converters.shape_tensors import map_elements, nonnegative
from fei.formats.from_onnx.ir import NodeDef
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
        if nonnegative(high - low - 1) or (nonnegative(high) and nonnegative(-1 - low)):
            return {sign}
        if nonnegative(high - low):
            signs.discard(-sign)
    return signs


@converts("Equal", *_ORDERS)
def _compare(node: NodeDef, a: Symbol, b: Symbol) -> Symbol:
    relation, b = _ORDERS.get(node.op_type, operator.eq), aligned(node, a, b)

    def of_sizes(a: Symbol, b: Symbol) -> Symbol:
        answers = {relation(sign, 0) for sign in _possible_signs(a, b)}
        return lift(answers.pop() if len(answers) == 1 else relation(a, b))

    return lift(relation(a, b)) if a.dtype == BOOL else map_elements(of_sizes, relation, sort_key(a), sort_key(b))


@converts(*_CONNECTIVES)
def _connect(node: NodeDef, a: Symbol, b: Symbol) -> Symbol:
    return map_elements(_CONNECTIVES[node.op_type], _CONNECTIVES[node.op_type], a, aligned(node, a, b))


@converts("Not")
def _negate(node: NodeDef, x: Symbol) -> Symbol:
    return map_elements(logic.logical_not, logic.logical_not, x)


def _choose_size(condition: Symbol, yes: Symbol, no: Symbol) -> Symbol:
    return logic.where(condition, yes, no) if condition.value is None else yes if condition.value else no


@converts("Where")
def _where(node: NodeDef, condition: Symbol, yes: Symbol, no: Symbol) -> Symbol:
    return cast_back(map_elements(_choose_size, logic.where, condition, yes, no), yes)


@converts("IsNaN")
def _is_nan(node: NodeDef, x: Symbol) -> Symbol:
    return logic.isnan(x)


@converts("IsInf")
def _is_infinite(node: NodeDef, x: Symbol) -> Symbol:
    positive, negative = bool(node.get("detect_positive", 1)), bool(node.get("detect_negative", 1))
    return ((x == np.inf) & positive) | ((x == -np.inf) & negative)
