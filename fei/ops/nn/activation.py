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
from fei.ops.math.exponential import exp, expm1, log, log1p
from fei.ops.math.logic import where
from fei.ops.math.special import NormalCdf, normal_density

# The cubic inside GELU's tanh approximation, doubled.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class Relu(Elementwise, kind="relu"):
    onnx = "Relu"

    def evaluate(self, *arrays: Array) -> Any:
        return np.maximum(arrays[0], 0)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(y > 0, head, 0)  # asking y means that x need not be kept


class Sigmoid(Elementwise, kind="sigmoid"):
    def evaluate(self, *arrays: Array) -> Any:
        return 1 / (1 + np.exp(-arrays[0]))

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        if onnx.portable:
            return onnx.node("Sigmoid", *inputs)
        # The runtime's own Sigmoid is 0 from -18 down, which a logarithm turns into infinity.
        exponential = onnx.node("Exp", onnx.node("Neg", *inputs))
        return onnx.node("Reciprocal", onnx.node("Add", exponential, np.ones((), inputs[0].dtype)))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * y * (1 - y)


class Activation(Elementwise):
    """One ONNX node in float32, whose attributes are the operator's fields, and otherwise its expansion."""

    emits_float64 = False

    def evaluate(self, *arrays: Array) -> None:
        return None

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node(self.onnx, *inputs, **vars(self))


class Softplus(Activation, kind="softplus"):
    onnx = "Softplus"

    def expand(self, x: Symbol) -> Symbol:
        return relu(x) + log1p(exp(-abs(x)))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * sigmoid(x)  # the expansion's two kinks would give 0 at 0


class Gelu(Activation, kind="gelu"):
    approximate: str = "none"
    onnx = "Gelu"

    def expand(self, x: Symbol) -> Symbol:
        return x * self.gate(x)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        near = clip(x, -40, 40)  # the gate is flat beyond, where infinity times its slope would be NaN
        if self.approximate == "none":
            return head * (self.gate(x) + near * normal_density(near))
        gate = self.gate(x)
        return head * (gate + near * gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * near * near))

    def gate(self, x: Symbol) -> Symbol:
        if self.approximate == "none":
            return NormalCdf()(x)
        near = clip(x, -40, 40)
        return sigmoid(near * (_LINEAR + _CUBIC * near * near))  # (1 + tanh(u)) / 2 is sigmoid(2 u)


class Silu(Activation, kind="silu"):
    def can_emit(self, *inputs: Symbol) -> bool:
        return False

    def expand(self, x: Symbol) -> Symbol:
        return maximum(x, -800) * sigmoid(x)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        gate = sigmoid(x)
        return head * (gate * (1 + clip(x, -800, 800) * (1 - gate)))  # as for Gelu


class OverClasses(ShapePreserving):
    axis: int = -1
    operands = "float"

    def infer(self, x: Symbol) -> TensorType:
        one_axis(self.axis, x.ndim)
        return TensorType(x.shape, x.dtype)

    def shifted(self, x: Symbol) -> Symbol:
        """x with its largest element at 0, so that exp cannot overflow."""
        return x - reduction.max(x, self.axis, keepdims=True)


class Softmax(OverClasses, kind="softmax"):
    def expand(self, x: Symbol) -> Symbol:
        weights = exp(self.shifted(x))
        return weights / weights.sum(self.axis, keepdims=True)

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("Softmax", x, axis=self.axis)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return y * (head - (head * y).sum(self.axis, keepdims=True))


class LogSoftmax(OverClasses, kind="log_softmax"):
    emits_float64 = False  # the runtime takes that logarithm in float32

    def expand(self, x: Symbol) -> Symbol:
        shifted = self.shifted(x)
        return shifted - log(exp(shifted).sum(self.axis, keepdims=True))

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("LogSoftmax", x, axis=self.axis)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head - exp(y) * head.sum(self.axis, keepdims=True)


def _negative_part(x: Symbol) -> Symbol:
    """What the branch for x <= 0 works on. An infinity there would make the gradient NaN, though it is dropped."""
    return where(x > 0, 0, x)


class LeakyRelu(Activation, kind="leaky_relu"):
    slope: float = 0.01

    def expand(self, x: Symbol) -> Symbol:
        return where(x > 0, x, x * self.slope)

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("LeakyRelu", *inputs, alpha=float(self.slope))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x > 0, head, head * self.slope)


class Prelu(Op, kind="prelu"):
    operands = "float"
    slots = (None, Slot("slope", Role.BIAS, '["constant", {"value": 0.25}]'))

    def infer_inputs(self, x: Symbol | None, slope: Symbol | None) -> list[Shape | None]:
        return [] if x is None else [None, (x.shape[one_axis(1, x.ndim)],)]

    def expand(self, x: Symbol, slope: Symbol) -> Symbol:
        check_parameters(self, [x, slope])
        return where(x > 0, x, _negative_part(x) * along(slope, 1, x.ndim))


class Elu(Activation, kind="elu"):
    alpha: float = 1.0
    onnx = "Elu"

    def expand(self, x: Symbol) -> Symbol:
        return where(x > 0, x, self.alpha * expm1(x))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(x > 0, head, head * (self.alpha * exp(_negative_part(x))))


class Selu(Activation, kind="selu"):
    onnx = "Selu"

    def expand(self, x: Symbol) -> Symbol:
        return 1.0507009873554805 * elu(x, 1.6732632423543772)  # these keep a mean of 0 and a variance of 1


class HardSigmoid(Activation, kind="hard_sigmoid"):
    def expand(self, x: Symbol) -> Symbol:
        return clip(x + 3, 0, 6) / 6

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("HardSigmoid", *inputs, alpha=1 / 6)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return where(abs(x) < 3, head / 6, 0)


class HardSwish(Activation, kind="hard_swish"):
    onnx = "HardSwish"

    def expand(self, x: Symbol) -> Symbol:
        return maximum(x, -3) * hard_sigmoid(x)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return head * where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5))


@function
def relu(x: Operand, *, name: str | None = None) -> Symbol:
    """max(x, 0)."""
    return Relu()(x, name=name)


@function
def sigmoid(x: Operand, *, name: str | None = None) -> Symbol:
    """1 / (1 + exp(-x))."""
    return Sigmoid()(x, name=name)


@function
def softplus(x: Operand, *, name: str | None = None) -> Symbol:
    """log(1 + exp(x)), without overflow."""
    return Softplus()(x, name=name)


@function
def silu(x: Operand, *, name: str | None = None) -> Symbol:
    """x * sigmoid(x)."""
    return Silu()(x, name=name)


@function
def gelu(x: Operand, approximate: Literal["none", "tanh"] = "none", *, name: str | None = None) -> Symbol:
    """x times the probability that a standard normal value is below x, or the usual tanh approximation of that."""
    require(approximate in ("none", "tanh"), f'approximate must be "none" or "tanh", not {approximate!r:.80}.')
    return Gelu(approximate)(x, name=name)


@function
def softmax(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """Probabilities along an axis."""
    return Softmax(check_int(axis, "axis"))(x, name=name)


@function
def log_softmax(x: Operand, axis: int = -1, *, name: str | None = None) -> Symbol:
    """The logarithm of `softmax`, accurate where the probabilities underflow."""
    return LogSoftmax(check_int(axis, "axis"))(x, name=name)


@function
def leaky_relu(x: Operand, slope: float = 0.01, *, name: str | None = None) -> Symbol:
    """x where it is positive, and slope * x elsewhere."""
    return LeakyRelu(check_number(slope, "slope"))(x, name=name)


@function
def prelu(x: Operand, *, slope: Operand | None = None, name: str | None = None) -> Symbol:
    """`leaky_relu` with a learned `slope` for each channel on axis 1. It starts at 0.25 and is not decayed."""
    return layer(Prelu(), [x], [slope], name)[0]


@function
def elu(x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Symbol:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return Elu(check_number(alpha, "alpha"))(x, name=name)


@function
def selu(x: Operand, *, name: str | None = None) -> Symbol:
    """`elu`, scaled so that deep stacks of layers keep their activations normalized."""
    return Selu()(x, name=name)


@function
def hard_sigmoid(x: Operand, *, name: str | None = None) -> Symbol:
    """x / 6 + 1 / 2, kept between 0 and 1."""
    return HardSigmoid()(x, name=name)


@function
def hard_swish(x: Operand, *, name: str | None = None) -> Symbol:
    """x * hard_sigmoid(x)."""
    return HardSwish()(x, name=name)
