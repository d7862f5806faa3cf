"""Activation functions."""

import math
from typing import Any, Literal

import numpy as np

from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import Array, Shape, TensorType, one_axis
from fei.graph.validation import check_int, check_number
from fei.ops.base.elementwise import Elementwise, ShapePreserving
from fei.ops.base.reshape import along
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math import reduction
from fei.ops.math.arithmetic import clip, maximum
from fei.ops.math.composite import Composite
from fei.ops.math.exponential import exp, expm1, log, log1p
from fei.ops.math.logic import where
from fei.ops.math.special import NormalCdf, normal_density

# The coefficients of the cubic in GELU's tanh approximation, doubled.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class Relu(Elementwise, kind="relu"):
    onnx = "Relu"

    def evaluate(self, *arrays: Array) -> Any:
        return np.maximum(arrays[0], 0)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(y > 0, cotangent, 0)  # uses y, so that x need not be saved


class Sigmoid(Elementwise, kind="sigmoid"):
    def evaluate(self, *arrays: Array) -> Any:
        return 1 / (1 + np.exp(-arrays[0]))

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        if onnx.portable:
            return onnx.node("Sigmoid", *inputs)
        # ONNX Runtime's Sigmoid is exactly 0 below -18, where its logarithm would be infinite.
        exponential = onnx.node("Exp", onnx.node("Neg", *inputs))
        return onnx.node("Reciprocal", onnx.node("Add", exponential, np.ones((), inputs[0].dtype)))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * y * (1 - y)


class OnnxActivation(Elementwise):
    """An activation that is one ONNX node in float32, with its fields as attributes, and decomposed in float64."""

    emits_float64 = False

    def evaluate(self, *arrays: Array) -> None:
        return None

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node(self.onnx, *inputs, **vars(self))


class Softplus(OnnxActivation, kind="softplus"):
    onnx = "Softplus"

    def expand(self, x: Symbol) -> Symbol:
        return relu(x) + log1p(exp(-abs(x)))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * sigmoid(x)  # differentiating the decomposition would give 0 at 0


class Gelu(OnnxActivation, kind="gelu"):
    approximate: str = "none"
    onnx = "Gelu"

    def expand(self, x: Symbol) -> Symbol:
        return x * self.gate(x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * (GeluSlope() if self.approximate == "none" else TanhGeluSlope())(x)

    def gate(self, x: Symbol) -> Symbol:
        return NormalCdf()(x) if self.approximate == "none" else _tanh_gate(_saturated(x))


def _saturated(x: Symbol) -> Symbol:
    """Clamps x where GELU's gate saturates, since infinity times the gate's zero slope would be NaN."""
    return clip(x, -40, 40)


def _tanh_gate(x: Symbol) -> Symbol:
    return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2 u)


class GeluSlope(Composite):
    """GELU's derivative as one primitive, so that the backward pass does not keep the gate."""

    def expand(self, x: Symbol) -> Symbol:
        x = _saturated(x)
        return NormalCdf()(x) + x * normal_density(x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        x = _saturated(x)
        return cotangent * (normal_density(x) * (2 - x * x))


class TanhGeluSlope(Composite):
    """The same for the tanh approximation."""

    def expand(self, x: Symbol) -> Symbol:
        gate = _tanh_gate(x := _saturated(x))
        return gate + x * gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        gate = _tanh_gate(x := _saturated(x))
        rate = _GELU_LINEAR + 3 * _GELU_CUBIC * x * x
        return cotangent * (gate * (1 - gate) * (2 * rate + x * (6 * _GELU_CUBIC * x + (1 - 2 * gate) * rate * rate)))


class Silu(OnnxActivation, kind="silu"):
    def can_emit(self, *inputs: Symbol) -> bool:
        return False

    def expand(self, x: Symbol) -> Symbol:
        return maximum(x, -800) * sigmoid(x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        gate = sigmoid(x)
        return cotangent * (gate * (1 + clip(x, -800, 800) * (1 - gate)))  # clamped as in Gelu


class SwiGlu(Elementwise, kind="swiglu"):
    """silu(gate) * x as one primitive, so that the backward pass keeps neither the sigmoid nor the SiLU."""

    arity = 2

    def can_emit(self, *inputs: Symbol) -> bool:
        return False

    def evaluate(self, *arrays: Array) -> None:
        return None

    def expand(self, gate: Symbol, x: Symbol) -> Symbol:
        return Silu()(gate) * x

    def gradient(self, cotangent: Symbol, y: Symbol, gate: Symbol, x: Symbol) -> list[Symbol]:
        activated = Silu()(gate)
        return [Silu().gradient(cotangent * x, activated, gate), cotangent * activated]


class SoftmaxBase(ShapePreserving):
    """Base class for softmax and log-softmax along one axis."""

    axis: int = -1
    operands = "float"

    def infer(self, x: Symbol) -> TensorType:
        one_axis(self.axis, x.ndim)
        return TensorType(x.shape, x.dtype)

    def shifted(self, x: Symbol) -> Symbol:
        """x minus its maximum, so that exp cannot overflow."""
        return x - reduction.max(x, self.axis, keepdims=True)


class Softmax(SoftmaxBase, kind="softmax"):
    def expand(self, x: Symbol) -> Symbol:
        weights = exp(self.shifted(x))
        return weights / weights.sum(self.axis, keepdims=True)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Softmax", x, axis=self.axis)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return y * (cotangent - (cotangent * y).sum(self.axis, keepdims=True))


class LogSoftmax(SoftmaxBase, kind="log_softmax"):
    emits_float64 = False  # ONNX Runtime takes that logarithm in float32

    def expand(self, x: Symbol) -> Symbol:
        shifted = self.shifted(x)
        return shifted - log(exp(shifted).sum(self.axis, keepdims=True))

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("LogSoftmax", x, axis=self.axis)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent - exp(y) * cotangent.sum(self.axis, keepdims=True)


def _negative_part(x: Symbol) -> Symbol:
    """min(x, 0), as input to the negative branch. Infinity there would give a NaN gradient even if unselected."""
    return where(x > 0, 0, x)


class LeakyRelu(OnnxActivation, kind="leaky_relu"):
    slope: float = 0.01

    def expand(self, x: Symbol) -> Symbol:
        return where(x > 0, x, x * self.slope)

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("LeakyRelu", *inputs, alpha=float(self.slope))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x > 0, cotangent, cotangent * self.slope)


class Prelu(Op, kind="prelu"):
    operands = "float"
    slots = (None, Slot("slope", Role.BIAS, '["constant", {"value": 0.25}]'))

    def infer_inputs(self, x: Symbol | None, slope: Symbol | None) -> list[Shape | None]:
        return [] if x is None else [None, (x.shape[one_axis(1, x.ndim)],)]

    def expand(self, x: Symbol, slope: Symbol) -> Symbol:
        check_parameters(self, [x, slope])
        return where(x > 0, x, _negative_part(x) * along(slope, 1, x.ndim))


class Elu(OnnxActivation, kind="elu"):
    alpha: float = 1.0
    onnx = "Elu"

    def expand(self, x: Symbol) -> Symbol:
        return where(x > 0, x, self.alpha * expm1(x))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x > 0, cotangent, cotangent * (self.alpha * exp(_negative_part(x))))


class Selu(OnnxActivation, kind="selu"):
    onnx = "Selu"

    def expand(self, x: Symbol) -> Symbol:
        return 1.0507009873554805 * elu(x, 1.6732632423543772)  # these preserve mean 0 and variance 1


class HardSigmoid(OnnxActivation, kind="hard_sigmoid"):
    def expand(self, x: Symbol) -> Symbol:
        return clip(x + 3, 0, 6) / 6

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("HardSigmoid", *inputs, alpha=1 / 6)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(abs(x) < 3, cotangent / 6, 0)


class HardSwish(OnnxActivation, kind="hard_swish"):
    onnx = "HardSwish"

    def expand(self, x: Symbol) -> Symbol:
        return maximum(x, -3) * hard_sigmoid(x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent * where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5))


@function
def relu(x: Operand, *, name: str | None = None) -> Symbol:
    """The rectified linear unit: max(x, 0).

    Example:
        >>> fei.evaluate(sym.relu)(np.array([-1.0, 2.0]))
        array([0., 2.])
    """
    return Relu()(x, name=name)


@function
def sigmoid(x: Operand, *, name: str | None = None) -> Symbol:
    """The logistic function: 1 / (1 + exp(-x)).

    Example:
        >>> fei.evaluate(sym.sigmoid)(np.array([0.0, 2.0])).round(3)
        array([0.5  , 0.881])
    """
    return Sigmoid()(x, name=name)


@function
def softplus(x: Operand, *, name: str | None = None) -> Symbol:
    """log(1 + exp(x)), without overflow.

    Example:
        >>> fei.evaluate(sym.softplus)(np.array([0.0, 2.0])).round(3)
        array([0.693, 2.127])
    """
    return Softplus()(x, name=name)


@function
def silu(x: Operand, *, name: str | None = None) -> Symbol:
    """The sigmoid linear unit, or swish: x * sigmoid(x).

    Example:
        >>> fei.evaluate(sym.silu)(np.array([-1.0, 2.0])).round(3)
        array([-0.269,  1.762])
    """
    return Silu()(x, name=name)


@function
def swiglu(gate: Operand, x: Operand, *, name: str | None = None) -> Symbol:
    """The gated unit of Llama's feed-forward layers: silu(gate) * x, in less memory than the two operators take.

    Example:
        >>> fei.evaluate(sym.swiglu)(np.array([-1.0, 2.0]), np.array([1.0, 2.0])).round(3)
        array([-0.269,  3.523])
    """
    return SwiGlu()(gate, x, name=name)


@function
def gelu(x: Operand, approximate: Literal["none", "tanh"] = "none", *, name: str | None = None) -> Symbol:
    """The Gaussian error linear unit: x * Φ(x), where Φ is the standard normal CDF.

    With `approximate="tanh"`, Φ(x) is (1 + tanh(√(2 / π) * (x + 0.044715 x³))) / 2.

    Example:
        >>> fei.evaluate(sym.gelu)(np.array([-1.0, 2.0])).round(3)
        array([-0.159,  1.954])
    """
    require(approximate in ("none", "tanh"), f'approximate must be "none" or "tanh", not {approximate!r:.80}.')
    return Gelu(approximate)(x, name=name)


@function
def softmax(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """exp(x) / sum(exp(x)) along an axis.

    Example:
        >>> fei.evaluate(sym.softmax)(np.array([0.0, 1.0])).round(3)
        array([0.269, 0.731])
    """
    return Softmax(check_int(axis, "axis"))(x, name=name)


@function
def log_softmax(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """x - logsumexp(x) along an axis: the logarithm of `softmax`, accurate where probabilities underflow.

    Example:
        >>> fei.evaluate(sym.log_softmax)(np.array([0.0, 1.0])).round(3)
        array([-1.313, -0.313])
    """
    return LogSoftmax(check_int(axis, "axis"))(x, name=name)


@function
def leaky_relu(x: Operand, slope: float = 0.01, *, name: str | None = None) -> Symbol:
    """x where it is positive, and slope * x elsewhere.

    Example:
        >>> fei.evaluate(sym.leaky_relu)(np.array([-1.0, 2.0]))
        array([-0.01,  2.  ])
    """
    return LeakyRelu(check_number(slope, "slope"))(x, name=name)


@function
def prelu(x: Operand, *, slope: Operand | None = None, name: str | None = None) -> Symbol:
    """Parametric ReLU: `leaky_relu` with a learned slope for each channel.

    Args:
        x: (batch, channels, ...).
        slope: A value to use instead of creating the parameter.

    Parameters created:
        <name>.slope: (channels,), initially 0.25, without weight decay.

    Returns:
        The shape of x.

    Example:
        >>> sym.prelu(sym.variable("x"), name="act").infer_shape(x=(8, 3, 5)).arguments
        {'x': (8, 3, 5), 'act.slope': (3,)}
    """
    return layer(Prelu(), [x], [slope], name)[0]


@function
def elu(x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Symbol:
    """The exponential linear unit: x where it is positive, and alpha * (exp(x) - 1) elsewhere.

    Example:
        >>> fei.evaluate(sym.elu)(np.array([-1.0, 2.0])).round(3)
        array([-0.632,  2.   ])
    """
    return Elu(check_number(alpha, "alpha"))(x, name=name)


@function
def selu(x: Operand, *, name: str | None = None) -> Symbol:
    """The scaled exponential linear unit of self-normalizing networks: about 1.0507 * elu(x, 1.6733).

    Example:
        >>> fei.evaluate(sym.selu)(np.array([-1.0, 2.0])).round(3)
        array([-1.111,  2.101])
    """
    return Selu()(x, name=name)


@function
def hard_sigmoid(x: Operand, *, name: str | None = None) -> Symbol:
    """clip(x / 6 + 1 / 2, 0, 1).

    Example:
        >>> fei.evaluate(sym.hard_sigmoid)(np.array([-4.0, 0.0, 4.0]))
        array([0. , 0.5, 1. ])
    """
    return HardSigmoid()(x, name=name)


@function
def hard_swish(x: Operand, *, name: str | None = None) -> Symbol:
    """x * hard_sigmoid(x).

    Example:
        >>> fei.evaluate(sym.hard_swish)(np.array([-1.5, 4.0]))
        array([-0.375,  4.   ])
    """
    return HardSwish()(x, name=name)
