"""The C template of each elementwise operator, on a `vec` of float32, a `dvec` of float64 or an `ivec` of booleans."""

from collections.abc import Sequence

from fei.graph.core import Op, Symbol
from fei.graph.types import FLOAT64
from fei.ops.math import arithmetic, exponential, hyperbolic, logic, special, trigonometric
from fei.ops.nn import activation

TO_FLOAT = "mask_to_float({0})"
TO_BOOL = "{0} != 0"
FRAME = "&frame"  # the first argument of every float64 function
WIDEN, NARROW, FLOAT64_TO_BOOL = (f"{name}_64({FRAME}, {{0}})" for name in ("widen", "narrow", "nonzero"))
FROM_STORED = "{0} > 0"  # for a boolean in memory, which is 0.0 or 1.0
UNIFORM = "uniform({0}, {1}, {2})"  # of a salted load, a row's number, and the bits of the rows' length

# These are cheaper to recompute than to store and load.
CHEAP: dict[type[Op], str] = {
    arithmetic.Add: "{0} + {1}",
    arithmetic.Subtract: "{0} - {1}",
    arithmetic.Multiply: "{0} * {1}",
    arithmetic.Negative: "-{0}",
    arithmetic.Abs: "vabs({0})",
    arithmetic.Maximum: "vmax({0}, {1})",
    arithmetic.Minimum: "vmin({0}, {1})",
    arithmetic.Floor: "vfloor({0})",
    arithmetic.Ceil: "-vfloor(-{0})",
    arithmetic.Round: "vround({0})",
    activation.Relu: "fast_max(splat(0), {0})",
    logic.Equal: "{0} == {1}",
    logic.Greater: "{0} > {1}",
    logic.GreaterEqual: "{0} >= {1}",
    logic.Less: "{0} < {1}",
    logic.LessEqual: "{0} <= {1}",
    logic.LogicalNot: "~{0}",
    logic.LogicalAnd: "{0} & {1}",
    logic.LogicalOr: "{0} | {1}",
    logic.LogicalXor: "{0} ^ {1}",
    logic.Where: "blend({0}, {1}, {2})",
}

COSTLY: dict[type[Op], str] = {
    arithmetic.Divide: "{0} / {1}",
    exponential.Sqrt: "vsqrt({0})",
    exponential.Exp: "vexp({0})",
    exponential.Log: "vlog({0})",
    trigonometric.Sin: "vsin({0})",
    trigonometric.Cos: "vcos({0})",
    hyperbolic.Tanh: "vtanh({0})",
    special.Erf: "verf({0})",
    special.NormalCdf: "vnormal_cdf({0})",
    activation.GeluSlope: "vgelu_slope({0})",
    activation.TanhGeluSlope: "vtanh_gelu_slope({0})",
    activation.Sigmoid: "vsigmoid({0})",
    activation.SwiGlu: "vmax({0}, splat(-800)) * vsigmoid({0}) * {1}",
}

C_TEMPLATES = CHEAP | COSTLY

# The functions in csrc/fused/float64.h.
_CHEAP64: dict[type[Op], str] = {
    arithmetic.Add: "add", arithmetic.Subtract: "subtract", arithmetic.Multiply: "multiply",
    arithmetic.Negative: "negative", arithmetic.Abs: "abs", arithmetic.Maximum: "max", arithmetic.Minimum: "min",
    activation.Relu: "relu", logic.Where: "blend", logic.Equal: "equal", logic.Less: "less",
    logic.LessEqual: "less_equal", logic.Greater: "greater", logic.GreaterEqual: "greater_equal",
}  # fmt: skip
_COSTLY64: dict[type[Op], str] = {
    arithmetic.Divide: "divide", arithmetic.Floor: "floor", arithmetic.Ceil: "ceil", arithmetic.Round: "rint",
    exponential.Sqrt: "sqrt", exponential.Pow: "pow", exponential.Exp: "exp", exponential.Expm1: "expm1",
    exponential.Log: "log", exponential.Log1p: "log1p", exponential.Log2: "log2", exponential.Log10: "log10",
    trigonometric.Sin: "sin", trigonometric.Cos: "cos", trigonometric.Tan: "tan", trigonometric.Arcsin: "asin",
    trigonometric.Arccos: "acos", trigonometric.Arctan: "atan", trigonometric.Arctan2: "atan2",
    hyperbolic.Sinh: "sinh", hyperbolic.Cosh: "cosh", hyperbolic.Tanh: "tanh",
    hyperbolic.Arcsinh: "asinh", hyperbolic.Arccosh: "acosh", hyperbolic.Arctanh: "atanh",
    special.Erf: "erf", special.NormalCdf: "normal_cdf", activation.Sigmoid: "sigmoid",
}  # fmt: skip
FUNCTIONS64 = _CHEAP64 | _COSTLY64

# Faster templates for a second argument that is not NaN.
CLAMPS = {CHEAP[arithmetic.Maximum]: "fast_max({1}, {0})", CHEAP[arithmetic.Minimum]: "fast_min({1}, {0})"}


def template_for(op: Op, inputs: Sequence[Symbol]) -> str | None:
    """An operator's C template for these inputs, if it has one."""
    if not inputs or inputs[-1].dtype != FLOAT64:
        return C_TEMPLATES.get(type(op))
    name = FUNCTIONS64.get(type(op))
    return name and f"{name}_64({FRAME}, {', '.join(f'{{{i}}}' for i in range(len(inputs)))})"


def is_costly(op: Op, inputs: Sequence[Symbol]) -> bool:
    """Whether an operator's template takes longer than a store and a load."""
    return type(op) in (_COSTLY64 if inputs[-1].dtype == FLOAT64 else COSTLY)
