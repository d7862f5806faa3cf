"""Epilogue fusion: adds a bias and a clamp to a matmul or convolution."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.kernel import UNBOUNDED, Bounds, Kernel
from fei.backend.cpu.registry import TilingSpec
from fei.graph.core import Node, Symbol
from fei.ops.math.arithmetic import Add, Maximum, Minimum
from fei.ops.nn.activation import Relu


class PendingCall(NamedTuple):
    """A kernel call that is not scheduled yet, so that a following bias or clamp can join its epilogue."""

    make: Callable[..., Kernel]
    inputs: list[Tensor]
    origin: Node | None
    tiling: TilingSpec | None = None
    bias: bool = False
    bounds: Bounds = UNBOUNDED

    def extended(self, node: Node, x: Symbol) -> PendingCall | None:
        """The call with `node`, a user of its result `x`, fused in, or None. The caller appends a bias to `inputs`."""
        others = [operand for operand in node.inputs if operand is not x]
        if isinstance(node.op, Relu):
            return self._clamped(max, 0.0)
        if not isinstance(node.op, Add | Maximum | Minimum) or len(others) != 1 or node.outputs[0].shape != x.shape:
            return None
        (other,) = others
        if isinstance(node.op, Add):
            fits = other.ndim and math.prod(other.shape) == other.shape[-1] == x.shape[-1]
            return self._untiled()._replace(bias=True) if fits and not self.bias and self.bounds == UNBOUNDED else None
        if other.value is None or other.value.size != 1 or math.isnan(limit := other.value.item()):
            return None
        return self._clamped(max if isinstance(node.op, Maximum) else min, limit)

    def _clamped(self, pick: Callable[[float, float], float], limit: float) -> PendingCall:
        return self._untiled()._replace(bounds=(pick(self.bounds[0], limit), pick(self.bounds[1], limit)))

    def _untiled(self) -> PendingCall:
        """Disables batch tiling for a batch reduction, since an epilogue applies to the total and not to each tile."""
        return self._replace(tiling=None) if self.tiling and self.tiling.reduces else self
