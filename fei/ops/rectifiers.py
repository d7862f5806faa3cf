"""Relatives of ReLU: activations that are made of pieces. At a kink, each has PyTorch's gradient."""

from fei.graph.core import Operand, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.op import Op, Role, Slot, function
from fei.graph.types import Shape, one_axis
from fei.graph.validation import number
from fei.ops.base.reshape import along
from fei.ops.base.variables import layer
from fei.ops.clipping import clip
from fei.ops.math.arithmetic import maximum
from fei.ops.math.exponential import exp, expm1
from fei.ops.math.logic import where
from fei.ops.math.matmul import check_parameters
from fei.ops.nn.activation import Activation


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
def leaky_relu(x: Operand, slope: float = 0.01, *, name: str | None = None) -> Symbol:
    """x where it is positive, and slope * x elsewhere."""
    return LeakyRelu(number(slope, "slope"))(x, name=name)


@function
def prelu(x: Operand, *, slope: Operand | None = None, name: str | None = None) -> Symbol:
    """`leaky_relu` with a learned `slope` for each channel on axis 1. It starts at 0.25 and is not decayed."""
    return layer(Prelu(), [x], [slope], name)[0]


@function
def elu(x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Symbol:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return Elu(number(alpha, "alpha"))(x, name=name)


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
