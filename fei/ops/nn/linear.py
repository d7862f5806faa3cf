"""The fully connected (dense) layer."""

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import Shape
from fei.graph.validation import check_int
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math.dequantize import Dequantize

XAVIER = '["xavier", {}]'
BIAS = Slot("bias", Role.BIAS)


class FullyConnected(Op, kind="fully_connected"):
    units: int
    operands = "float"
    slots = (None, Slot("weight", Role.WEIGHT, XAVIER), BIAS)

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        if x is not None and x.ndim == 0:
            raise ShapeError("it has no axis of features")
        return [None, None if x is None else (self.units, x.shape[-1]), (self.units,)]

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, weight] if bias is None else [x, weight, bias])
        y = x @ weight.T
        return y if bias is None else y + bias

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].ndim == 2 and not isinstance(inputs[1].node.op, Dequantize)

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Gemm", *inputs, transB=1)


@function
def fully_connected(
    x: Operand, units: int, *, bias: bool | Operand = True, weight: Operand | None = None, name: str | None = None
) -> Symbol:
    """A dense (linear) layer on the last axis: x @ weight.T + bias.

    Args:
        x: (..., features).
        units: The number of output features.
        bias: True to create a bias, False for none, or a value to use.
        weight: A value to use instead of creating the weight, as for tied weights.

    Parameters created:
        <name>.weight: (units, features), with Xavier initialization.
        <name>.bias: (units,), initially 0, without weight decay.

    Returns:
        (..., units).

    Example:
        >>> y = sym.fully_connected(sym.variable("x", shape=(8, 3)), 4, name="fc")
        >>> y.shape, y.list_arguments()
        ((8, 4), ['x', 'fc.weight', 'fc.bias'])
    """
    return layer(FullyConnected(check_int(units, "units", 1)), [x], [weight, bias], name)[0]
