"""The fully connected (dense) layer."""

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import Shape
from fei.graph.validation import check_int
from fei.ops.base.variables import check_parameters, layer

XAVIER = '["xavier", {}]'
BIAS = Slot("bias", Role.BIAS)


class FullyConnected(Op, kind="fully_connected"):
    units: int
    operands = "float"
    slots = (None, Slot("weight", Role.WEIGHT, XAVIER), BIAS)

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        if x is not None and x.ndim == 0:
            raise ShapeNotAgree("it has no axis of features")
        return [None, None if x is None else (self.units, x.shape[-1]), (self.units,)]

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, weight] if bias is None else [x, weight, bias])
        y = x @ weight.T
        return y if bias is None else y + bias

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].ndim == 2

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Gemm", *inputs, transB=1)


@function
def fully_connected(
    x: Operand, units: int, *, bias: bool | Operand = True, weight: Operand | None = None, name: str | None = None
) -> Symbol:
    """x @ weight.T + bias, on the last axis. `weight` is (units, in)."""
    return layer(FullyConnected(check_int(units, "units", 1)), [x], [weight, bias], name)[0]
