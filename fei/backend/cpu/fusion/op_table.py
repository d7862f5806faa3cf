"""The C template of each elementwise operator, on a `vec` of floats or an `ivec` of booleans."""

from fei.graph.core import Op
from fei.ops.math import arithmetic, exponential, hyperbolic, logic, special, trigonometric
from fei.ops.nn import activation

TO_FLOAT = "mask_to_float({0})"
TO_BOOL = "{0} != 0"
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

# Faster templates for a second argument that is not NaN.
CLAMPS = {CHEAP[arithmetic.Maximum]: "fast_max({1}, {0})", CHEAP[arithmetic.Minimum]: "fast_min({1}, {0})"}
