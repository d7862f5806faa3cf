"""Elementwise mathematics. Integers keep their dtype, which fei's operators would widen."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from fei.formats.from_onnx.converters.legacy import aligned
from fei.formats.from_onnx.converters.registry import Call, Unconverted, converts
from fei.formats.from_onnx.converters.shape_tensors import at_least_zero, each_element
from fei.graph.core import Symbol
from fei.graph.types import FLOAT64, INT64
from fei.ops.base.elementwise import cast
from fei.ops.base.size import dim_of
from fei.ops.math import arithmetic, exponential, hyperbolic, trigonometric
from fei.ops.math.arithmetic import clip
from fei.ops.math.exponential import reciprocal
from fei.ops.math.logic import where
from fei.ops.math.special import erf
from fei.ops.tensor.dims import max_dim, min_dim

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


def narrowed(result: Symbol, x: Symbol) -> Symbol:
    """A result in the integer type of x. Floats stay as they are, since a graph may be bound in float64."""
    return result if x.dtype.kind == result.dtype.kind == "f" else cast(result, x.dtype)


def ordered(x: Symbol) -> Symbol:
    """Numbers in the order of x. fei compares integers in int64, where the upper half of uint64 would be negative."""
    return cast(x, INT64) + np.iinfo(INT64).min if x.dtype == np.uint64 else x


def require_signed_range(x: Symbol) -> None:
    """Leave uint64 to the runtime, for the same reason."""
    if x.dtype == np.uint64:
        raise Unconverted


@converts(*_UNARY)
def unary(call: Call, x: Symbol) -> Symbol:
    return narrowed(_UNARY[call.op_type](x), x)


@converts("Abs")
def absolute(call: Call, x: Symbol) -> Symbol:
    if x.dtype.kind == "u":
        return x
    return narrowed(each_element(lambda each: each if at_least_zero(each) else abs(each), abs, x), x)


@converts("Sign")
def sign(call: Call, x: Symbol) -> Symbol:
    return narrowed(x != 0 if x.dtype.kind == "u" else arithmetic.sign(x), x)


@converts(*_FOLDS)
def fold(call: Call, *inputs: Symbol) -> Symbol:
    combine = _FOLDS[call.op_type]
    return narrowed(
        functools.reduce(lambda a, b: each_element(combine, combine, a, aligned(call, a, b)), inputs), inputs[0]
    )


@converts("Mean")
def mean(call: Call, *inputs: Symbol) -> Symbol:
    return arithmetic.divide(functools.reduce(operator.add, inputs), len(inputs))


@converts("Max", "Min")
def extreme(call: Call, *inputs: Symbol) -> Symbol:
    if inputs[0].dtype == np.uint64:
        return cast(extreme(call, *map(ordered, inputs)) + np.iinfo(INT64).min, np.uint64)
    rules = (max_dim, arithmetic.maximum) if call.op_type == "Max" else (min_dim, arithmetic.minimum)
    return narrowed(functools.reduce(lambda a, b: each_element(*rules, a, b), inputs), inputs[0])


def truncated_quotient(a: Symbol, b: Symbol) -> Symbol:
    """The quotient of integers, rounded towards zero."""
    quotient = a // b
    return where((quotient < 0) & (quotient * b != a), quotient + 1, quotient)


def _divides(a: Symbol, b: Symbol) -> bool:
    return dim_of(a) // dim_of(b) * dim_of(b) == dim_of(a) if dim_of(b) != 0 else False


def _quotient_of_sizes(a: Symbol, b: Symbol) -> Symbol:
    return a // b if _divides(a, b) or (at_least_zero(a) and at_least_zero(b)) else truncated_quotient(a, b)


def _unsigned_quotient(a: Symbol, b: Symbol) -> Symbol:
    """Half of a uint64 fits in int64. Twice the quotient of that half is at most 1 short."""
    top, bottom = cast(a, INT64), cast(b, INT64)
    half = top // 2 + where(top < 0, np.iinfo(INT64).min, 0)
    guess = where(bottom < 0, 0, half // bottom * 2)
    return guess + (ordered(cast(top - guess * bottom, np.uint64)) >= ordered(b))


@converts("Div")
def divide(call: Call, a: Symbol, b: Symbol) -> Symbol:
    b = aligned(call, a, b)
    if a.dtype == np.uint64:
        return narrowed(_unsigned_quotient(a, b), a)
    return a / b if a.dtype.kind == "f" else narrowed(each_element(_quotient_of_sizes, truncated_quotient, a, b), a)


@converts("Mod")
def remainder(call: Call, a: Symbol, b: Symbol) -> Symbol:
    def rule(a: Symbol, b: Symbol) -> Symbol:
        if not call.get("fmod"):
            return a % b
        # C's remainder, which takes the dividend's sign.
        return where(a < 0, -(-a % abs(b)), a % abs(b))

    if a.dtype == np.uint64:
        return narrowed(a - _unsigned_quotient(a, b) * b, a)
    return narrowed(each_element(lambda a, b: 0 if _divides(a, b) else rule(a, b), rule, a, b), a)


@converts("Pow")
def power(call: Call, x: Symbol, exponent: Symbol) -> Symbol:
    exponent = aligned(call, x, exponent)
    if x.dtype.kind == "f":
        return x ** cast(exponent, x.dtype)
    return narrowed((cast(x, FLOAT64) if exponent.dtype.kind == "f" else x) ** exponent, x)


@converts("Clip")
def clipped(call: Call, x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    require_signed_range(x)
    if call.opset < 11:
        return clip(x, call.get("min"), call.get("max"))
    return narrowed(clip(x, *(None if each is None else each.reshape(()) for each in (low, high))), x)
