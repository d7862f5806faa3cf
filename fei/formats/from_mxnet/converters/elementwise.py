"""Elementwise operators. A result has its first input's dtype, so comparisons give floats."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal

from fei import sym
from fei.formats.from_mxnet.converters.registry import compute_dtype, converts, mxnet_dtype
from fei.graph.core import Symbol
from fei.graph.types import agree
from fei.ops.base.reshape import along

DTypeName = Literal["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]


def in_dtype_of(x: Symbol, result: Symbol) -> Symbol:
    """Cast a result to the MXNet dtype of x. Comparisons and indices get a zero gradient, as in MXNet."""
    converted = sym.cast(result, mxnet_dtype(x))
    return sym.stop_gradient(converted) if result.dtype.kind != "f" and converted.dtype.kind == "f" else converted


def _softsign(x: Symbol) -> Symbol:
    return x / (1 + abs(x))


def _round(x: Symbol) -> Symbol:
    """Round half away from zero."""
    integer = sym.floor(abs(x))
    return sym.sign(x) * (integer + sym.floor((abs(x) - integer) * 2))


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

# By the stem of their names, as in `_plus`, `_Plus`, `broadcast_plus`, `_plus_scalar` and `_PlusScalar`.
_BINARY: dict[str, Callable[[Any, Any], Symbol]] = {
    "plus": operator.add,
    "minus": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "power": operator.pow,
    "mod": lambda a, b: sym.where(b == 0, 0, a % b),
    # Of two equal elements, the first gets the whole gradient.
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
_REVERSIBLE = ("minus", "div", "power", "mod")  # these also take the scalar first, as `_rminus_scalar` does
# Further names: for equal shapes, with broadcasting, with a scalar second, and with a scalar first.
_ALIASES = {
    "plus": ("elemwise_add _add _grad_add", "broadcast_add _npi_add", "_npi_add_scalar", ""),
    "minus": ("elemwise_sub _sub", "broadcast_sub _npi_subtract", "_npi_subtract_scalar", "_npi_rsubtract_scalar"),
    "mul": ("elemwise_mul", "_npi_multiply", "_npi_multiply_scalar", ""),
    "div": ("elemwise_div", "", "", ""),
    "power": ("", "_npi_power", "_npi_power_scalar", "_npi_rpower_scalar"),
}


def _register_unary(names: str, rule: Callable[[Symbol], Symbol]) -> None:
    @converts(names, same_shapes=True)
    def unary(x: Symbol) -> Symbol:
        return in_dtype_of(x, rule(x))


def _register_binary(stem: str, rule: Callable[[Any, Any], Symbol]) -> None:
    (same, broadcast, second, first), camel = _ALIASES.get(stem, [""] * 4), stem.title().replace("_", "")

    @converts(f"_{stem} _{stem.title()} {same}", same_shapes=True)
    @converts(f"broadcast_{stem} {broadcast}")
    def binary(a: Symbol, b: Symbol) -> Symbol:
        return in_dtype_of(a, rule(a, b))

    def operand(scalar: float, x: Symbol) -> Symbol:
        return sym.constant(scalar if mxnet_dtype(x).kind == "f" else int(scalar))

    @converts(f"_{stem}_scalar _{camel}Scalar {second}", same_shapes=True)
    def scalar_second(x: Symbol, *, scalar: float, is_int: bool = False) -> Symbol:
        return binary(x, operand(scalar, x))

    @converts(f"_r{stem}_scalar _R{camel}Scalar {first}" if stem in _REVERSIBLE else "", same_shapes=True)
    def scalar_first(x: Symbol, *, scalar: float, is_int: bool = False) -> Symbol:
        return in_dtype_of(x, rule(operand(scalar, x), x))


for _names, _rule in _UNARY.items():
    _register_unary(_names, _rule)
for _stem, _operator in _BINARY.items():
    _register_binary(_stem, _operator)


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
    return sym.cast(x, compute_dtype(dtype))


@converts("clip _npi_clip", same_shapes=True)
def clip(x: Symbol, *, a_min: float | None = None, a_max: float | None = None) -> Symbol:
    y = x if a_max is None else sym.where(x > a_max, a_max, x)
    return sym.cast(y if a_min is None else sym.where(x < a_min, a_min, y), mxnet_dtype(x))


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
