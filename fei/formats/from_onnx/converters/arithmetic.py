"""Elementwise mathematics. Integers keep their dtype, which fei's operators would widen."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from fei.errors import BadArgument
from fei.formats.from_onnx.converters.legacy import aligned
from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.converters.shape_tensors import map_elements, nonnegative
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.types import FLOAT64, INT64
from fei.ops.base.elementwise import cast
from fei.ops.base.size import dim_of
from fei.ops.math import arithmetic, exponential, hyperbolic, trigonometric
from fei.ops.math.arithmetic import clip
from fei.ops.math.exponential import reciprocal
from fei.ops.math.logic import where
from fei.ops.math.special import erf
from fei.ops.tensor.dims import max_dim, min_dim
from fei.ops.tensor.gather_scatter import take

_UNARY: dict[str, Callable[[Symbol], Symbol]] = {
    "Acos": trigonometric.arccos,
    "Acosh": hyperbolic.arccosh,
    "Asin": trigonometric.arcsin,
    "Asinh": hyperbolic.arcsinh,
    "Atan": trigonometric.arctan,
    "Atanh": hyperbolic.arctanh,
    "Ceil": arithmetic.ceil,
    "Cos": trigonometric.cos,
    "Cosh": hyperbolic.cosh,
    "Erf": erf,
    "Exp": exponential.exp,
    "Expm1": exponential.expm1,
    "Floor": arithmetic.floor,
    "Log": exponential.log,
    "Log1p": exponential.log1p,
    "Neg": arithmetic.negative,
    "Reciprocal": reciprocal,
    "Round": arithmetic.round,
    "Sin": trigonometric.sin,
    "Sinh": hyperbolic.sinh,
    "Sqrt": exponential.sqrt,
    "Tan": trigonometric.tan,
    "Tanh": hyperbolic.tanh,
}
_FOLDS = {"Add": operator.add, "Sum": operator.add, "Sub": operator.sub, "Mul": operator.mul}


def cast_back(result: Symbol, x: Symbol) -> Symbol:
    """Cast a result back to the dtype of x. Floats are left alone, since a graph may be bound in float64."""
    return result if x.dtype.kind == result.dtype.kind == "f" else cast(result, x.dtype)


def sort_key(x: Symbol) -> Symbol:
    """Values that sort like x. fei compares integers as int64, where the upper half of uint64 is negative."""
    return cast(x, INT64) + np.iinfo(INT64).min if x.dtype == np.uint64 else x


def require_signed_range(x: Symbol) -> None:
    """Fall back to a pass-through node for uint64, whose upper half does not fit in int64."""
    if x.dtype == np.uint64:
        raise Unconverted


@converts(*_UNARY)
def _unary(node: NodeDef, x: Symbol) -> Symbol:
    return cast_back(_UNARY[node.op_type](x), x)


@converts("Abs")
def _absolute(node: NodeDef, x: Symbol) -> Symbol:
    if x.dtype.kind == "u":
        return x
    return cast_back(map_elements(lambda size: size if nonnegative(size) else abs(size), abs, x), x)


@converts("Sign")
def _sign(node: NodeDef, x: Symbol) -> Symbol:
    return cast_back(x != 0 if x.dtype.kind == "u" else arithmetic.sign(x), x)


@converts(*_FOLDS)
def _fold(node: NodeDef, *inputs: Symbol) -> Symbol:
    combine = _FOLDS[node.op_type]
    y = functools.reduce(lambda a, b: map_elements(combine, combine, a, aligned(node, a, b)), inputs)
    return cast_back(y, inputs[0])


@converts("Mean")
def _mean(node: NodeDef, *inputs: Symbol) -> Symbol:
    return arithmetic.divide(functools.reduce(operator.add, inputs), len(inputs))


@converts("Max", "Min")
def _extreme(node: NodeDef, *inputs: Symbol) -> Symbol:
    if inputs[0].dtype == np.uint64:
        return cast(_extreme(node, *map(sort_key, inputs)) + np.iinfo(INT64).min, np.uint64)
    rules = (max_dim, arithmetic.maximum) if node.op_type == "Max" else (min_dim, arithmetic.minimum)
    return cast_back(functools.reduce(lambda a, b: map_elements(*rules, a, b), inputs), inputs[0])


def truncated_quotient(a: Symbol, b: Symbol) -> Symbol:
    """The quotient of integers, rounded towards zero."""
    quotient = a // b
    return where((quotient < 0) & (quotient * b != a), quotient + 1, quotient)


def _divides(a: Symbol, b: Symbol) -> bool:
    return dim_of(a) // dim_of(b) * dim_of(b) == dim_of(a) if dim_of(b) != 0 else False


def _quotient_of_sizes(a: Symbol, b: Symbol) -> Symbol:
    return a // b if _divides(a, b) or (nonnegative(a) and nonnegative(b)) else truncated_quotient(a, b)


def _unsigned_quotient(a: Symbol, b: Symbol) -> Symbol:
    """uint64 division in int64: divide half of a, double the quotient, and add 1 if that falls short."""
    top, bottom = cast(a, INT64), cast(b, INT64)
    half = top // 2 + where(top < 0, np.iinfo(INT64).min, 0)
    guess = where(bottom < 0, 0, half // bottom * 2)
    return guess + (sort_key(cast(top - guess * bottom, np.uint64)) >= sort_key(b))


@converts("Div")
def _divide(node: NodeDef, a: Symbol, b: Symbol) -> Symbol:
    b = aligned(node, a, b)
    if a.dtype == np.uint64:
        return cast_back(_unsigned_quotient(a, b), a)
    return a / b if a.dtype.kind == "f" else cast_back(map_elements(_quotient_of_sizes, truncated_quotient, a, b), a)


@converts("Mod")
def _remainder(node: NodeDef, a: Symbol, b: Symbol) -> Symbol:
    def rule(a: Symbol, b: Symbol) -> Symbol:
        if not node.get("fmod"):
            return a % b
        # C's remainder, which takes the dividend's sign.
        return where(a < 0, -(-a % abs(b)), a % abs(b))

    if a.dtype == np.uint64:
        return cast_back(a - _unsigned_quotient(a, b) * b, a)
    return cast_back(map_elements(lambda a, b: 0 if _divides(a, b) else rule(a, b), rule, a, b), a)


@converts("Pow")
def _power(node: NodeDef, x: Symbol, exponent: Symbol) -> Symbol:
    exponent = aligned(node, x, exponent)
    if x.dtype.kind == "f":
        return x ** cast(exponent, x.dtype)
    return cast_back((cast(x, FLOAT64) if exponent.dtype.kind == "f" else x) ** exponent, x)


@converts("Clip")
def _clipped(node: NodeDef, x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    require_signed_range(x)
    if node.opset < 11:
        return clip(x, node.get("min"), node.get("max"))
    return cast_back(clip(x, *(None if bound is None else bound.reshape(()) for bound in (low, high))), x)


@converts("BitShift")
def _shift(node: NodeDef, x: Symbol, count: Symbol) -> Symbol:
    require_signed_range(x)
    if (direction := node.get("direction")) not in ("LEFT", "RIGHT") or x.dtype.kind not in "iu":
        raise BadArgument("it shifts integers, LEFT or RIGHT")
    # A longer or negative shift leaves only the sign, as one to the right by 63 does.
    fits = (count >= 0) & (count < (64 if direction == "LEFT" else 63))
    factor = take(lift(1 << np.arange(64)), where(fits, count, 0))
    shifted = where(fits, x * factor, 0) if direction == "LEFT" else where(fits, x // factor, where(x < 0, -1, 0))
    return cast(shifted, x.dtype)
