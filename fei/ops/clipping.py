"""Keeping values between bounds."""

from collections.abc import Sequence

from fei.graph.core import Operand, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.op import function
from fei.graph.types import TensorType, broadcast_shapes
from fei.ops.base.elementwise import KeepsShape
from fei.ops.math.arithmetic import maximum, minimum
from fei.ops.math.logic import where


class Clip(KeepsShape, kind="clip"):
    """Its inputs are x and then the bounds that it has."""

    has_min: bool = True
    has_max: bool = True
    operands = "number"

    def accepts(self, count: int) -> bool:
        return count == 1 + self.has_min + self.has_max

    def infer(self, x: Symbol, *bounds: Symbol) -> TensorType:
        return TensorType(broadcast_shapes(x.shape, *(each.shape for each in bounds)), x.dtype)

    def simplify(self, x: Symbol, *bounds: Symbol) -> Symbol | None:
        # Integers may be lengths, which must fold, and the runtime's Clip is wrong for large ones.
        return None if bounds and x.dtype.kind == "f" else self.expand(x, *bounds)

    def expand(self, x: Symbol, *bounds: Symbol) -> Symbol:
        x = maximum(x, bounds[0]) if self.has_min else x
        return minimum(x, bounds[-1]) if self.has_max else x

    def can_emit(self, *inputs: Symbol) -> bool:
        # ONNX takes a missing bound to be the largest finite number, and would clip infinity to it.
        return self.has_min and self.has_max and all(each.ndim == 0 for each in inputs[1:])

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("Clip", *inputs)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, *bounds: Symbol) -> Sequence[Symbol]:
        for_bounds = []
        if self.has_max:
            above = (maximum(x, bounds[0]) if self.has_min else x) > bounds[-1]
            for_bounds, head = [where(above, head, 0)], where(above, 0, head)
        if self.has_min:
            below = x < bounds[0]
            for_bounds, head = [where(below, head, 0), *for_bounds], where(below, 0, head)
        return [head, *for_bounds]


@function
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, *, name: str | None = None) -> Symbol:
    """x, raised to `min` and then lowered to `max`. Either may be a symbol. Exactly at a bound, x gets the gradient."""
    bounds = [each for each in (min, max) if each is not None]
    return Clip(min is not None, max is not None)(x, *bounds, name=name)
