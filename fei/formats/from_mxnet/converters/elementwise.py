"""Operators that work element by element. A result has its first input's dtype, so comparisons give floats."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal

from fei import sym
from fei.formats.from_mxnet.converters.registry import converts, own_dtype, stand_in
from fei.graph.core import Symbol
from fei.graph.types import agree
from fei.ops.base.reshape import along

DTypeName = Literal["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]


def in_dtype_of(x: Symbol, result: Symbol) -> Symbol:
    """Comparisons and indices have a gradient of 0 in MXNet, where fei would say that they have none."""
    converted = sym.cast(result, own_dtype(x))
    return sym.stop_gradient(converted) if result.dtype.kind != "f" and converted.dtype.kind == "f" else converted


def _softsign(x: Symbol) -> Symbol:
    return x / (1 + abs(x))


def _round(x: Symbol) -> Symbol:
    """Halves go away from 0."""
    whole = sym.floor(abs(x))
    return sym.sign(x) * (whole + sym.floor((abs(x) - whole) * 2))


ACTIVATIONS: dict[str, Callable[[Symbol], Symbol]] = {
    "relu": sym.relu,
    "sigmoid": sym.sigmoid,
    "tanh": sym.tanh,
    "softrelu": sym.softplus,
    "softsign": _softsign,
    "log_sigmoid": lambda x: -sym.softplus(-x),
    "mish": lambda x: x * sym.tanh(sym.softplus(x)),
}

_AS_IN_FEI = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf exp expm1 floor log log10 log1p log2
negative ones_like reciprocal sign sin sinh sqrt square tan zeros_like"""

_UNARY: dict[str, Callable[[Symbol], Symbol]] = {
    **{f"{name} _npi_{name}": getattr(sym, name) for name in _AS_IN_FEI.split()},
    **ACTIVATIONS,
    "_npi_absolute": sym.abs,
    "_npi_tanh": sym.tanh,
    "_npx_relu": sym.relu,
    "_npx_sigmoid": sym.sigmoid,
    "_npx_erf": sym.erf,
    "BlockGrad stop_gradient _npx_stop_gradient": sym.stop_gradient,
    "rsqrt": lambda x: 1 / sym.sqrt(x),
    "cbrt": lambda x: sym.sign(x) * abs(x) ** (1 / 3),
    "rcbrt": lambda x: sym.sign(x) * abs(x) ** (-1 / 3),
    "round": _round,
    "rint": lambda x: sym.ceil(x) - sym.floor((sym.ceil(x) - x) * 2),
    "fix trunc": lambda x: sym.sign(x) * sym.floor(abs(x)),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "logical_not": lambda x: x == 0,
    "_contrib_div_sqrt_dim": lambda x: x / sym.sqrt(sym.size(x, -1) * 1.0),
}

# The rule, then its names: on equal shapes, with broadcasting, with a scalar second, and with a scalar first.
_BINARY: list[tuple[Callable[[Any, Any], Symbol], str, str, str, str]] = [
    (
        operator.add,
        "elemwise_add _plus _Plus _add _grad_add",
        "broadcast_add broadcast_plus _npi_add",
        "_plus_scalar _PlusScalar _npi_add_scalar",
        "",
    ),
    (
        operator.sub,
        "elemwise_sub _minus _Minus _sub",
        "broadcast_sub broadcast_minus _npi_subtract",
        "_minus_scalar _MinusScalar _npi_subtract_scalar",
        "_rminus_scalar _RMinusScalar _npi_rsubtract_scalar",
    ),
    (
        operator.mul,
        "elemwise_mul _mul _Mul",
        "broadcast_mul _npi_multiply",
        "_mul_scalar _MulScalar _npi_multiply_scalar",
        "",
    ),
    (operator.truediv, "elemwise_div _div _Div", "broadcast_div", "_div_scalar _DivScalar", "_rdiv_scalar _RDivScalar"),
    (
        operator.pow,
        "_power _Power",
        "broadcast_power _npi_power",
        "_power_scalar _PowerScalar _npi_power_scalar",
        "_rpower_scalar _RPowerScalar _npi_rpower_scalar",
    ),
    (
        lambda a, b: sym.where(b == 0, 0, a % b),
        "_mod _Mod",
        "broadcast_mod",
        "_mod_scalar _ModScalar",
        "_rmod_scalar _RModScalar",
    ),
]
# Of two equal elements, the first gets the whole gradient.
_REGULAR: dict[str, Callable[[Any, Any], Symbol]] = {
    "maximum": lambda a, b: sym.where(a < b, b, a),
    "minimum": lambda a, b: sym.where(a > b, b, a),
    "hypot": lambda a, b: sym.sqrt(a * a + b * b),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "lesser": operator.lt,
    "lesser_equal": operator.le,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
}
_BINARY += [
    (
        rule,
        f"_{name} _{name.title()}",
        f"broadcast_{name}",
        f"_{name}_scalar _{name.title().replace('_', '')}Scalar",
        "",
    )
    for name, rule in _REGULAR.items()
]


def _register_unary(names: str, rule: Callable[[Symbol], Symbol]) -> None:
    @converts(names, same_shapes=True)
    def unary(x: Symbol) -> Symbol:
        return in_dtype_of(x, rule(x))


def _register_binary(rule: Callable[[Any, Any], Symbol], same: str, broadcast: str, second: str, first: str) -> None:
    @converts(same, same_shapes=True)
    @converts(broadcast)
    def binary(a: Symbol, b: Symbol) -> Symbol:
        return in_dtype_of(a, rule(a, b))

    def operand(scalar: float, x: Symbol) -> Symbol:
        return sym.constant(scalar if own_dtype(x).kind == "f" else int(scalar))

    @converts(second, same_shapes=True)
    def scalar_second(x: Symbol, *, scalar: float, is_int: bool = False) -> Symbol:
        return binary(x, operand(scalar, x))

    @converts(first, same_shapes=True)
    def scalar_first(x: Symbol, *, scalar: float, is_int: bool = False) -> Symbol:
        return in_dtype_of(x, rule(operand(scalar, x), x))


for _names, _rule in _UNARY.items():
    _register_unary(_names, _rule)
for _row in _BINARY:
    _register_binary(*_row)


@converts("_npi_true_divide")
def true_divide(a: Symbol, b: Symbol) -> Symbol:
    return a / b


@converts("_npi_true_divide_scalar", same_shapes=True)
def true_divide_scalar(x: Symbol, *, scalar: float, is_int: bool = False) -> Symbol:
    return x / scalar


@converts("_copy identity _np_copy _CrossDeviceCopy", same_shapes=True, rearranges=True)
def copy(x: Symbol) -> Symbol:
    return x


@converts("add_n ElementWiseSum", same_shapes=True)
def add_n(first: Symbol, *others: Symbol) -> Symbol:
    return sum(others, first)


@converts("Cast cast amp_cast _npx_cast", same_shapes=True)
def cast(x: Symbol, *, dtype: DTypeName) -> Symbol:
    return sym.cast(x, stand_in(dtype))


@converts("clip _npi_clip", same_shapes=True)
def clip(x: Symbol, *, a_min: float | None = None, a_max: float | None = None) -> Symbol:
    y = x if a_max is None else sym.where(x > a_max, a_max, x)
    return sym.cast(y if a_min is None else sym.where(x < a_min, a_min, y), own_dtype(x))


@converts("hard_sigmoid", same_shapes=True)
def hard_sigmoid(x: Symbol, *, alpha: float = 0.2, beta: float = 0.5) -> Symbol:
    return sym.clip(x * alpha + beta, 0, 1)


@converts("smooth_l1", same_shapes=True)
def smooth_l1(x: Symbol, *, scalar: float = 1) -> Symbol:
    return sym.where(abs(x) > scalar**-2, abs(x) - 0.5 * scalar**-2, x * x * (0.5 * scalar**2))


@converts("where")
def where(condition: Symbol, yes: Symbol, no: Symbol) -> Symbol:
    chooses_rows = condition.ndim == 1 and yes.ndim > 1 and agree(condition.shape, yes.shape[:1])
    return sym.where((along(condition, 0, yes.ndim) if chooses_rows else condition) != 0, yes, no)
