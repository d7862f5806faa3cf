"""What a product or convolution can do to its results on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.kernel import Kernel
from fei.backend.cpu.kernels.gemm_conv_pool import UNBOUNDED, Bounds
from fei.backend.cpu.registry import Cut, shape_of
from fei.graph.core import Node, Symbol
from fei.ops.math.arithmetic import Add, Maximum, Minimum
from fei.ops.nn.activation import Relu


class Unfinished(NamedTuple):
    """A call that waits to see whether a bias or constant bounds follow."""

    make: Callable[..., Kernel]
    inputs: list[Tensor]
    origin: Node | None
    cut: Cut | None = None
    bias: bool = False
    bounds: Bounds = UNBOUNDED

    def extended(self, node: Node, x: Symbol) -> Unfinished | None:
        """The call if it also did the work of a node that uses its result `x`. A bias is still to be passed."""
        others = [each for each in node.inputs if each is not x]
        if isinstance(node.op, Relu):
            return self._limited(max, 0.0)
        if not isinstance(node.op, Add | Maximum | Minimum) or len(others) != 1 or node.outputs[0].shape != x.shape:
            return None
        (other,) = others
        if isinstance(node.op, Add):
            fits = other.ndim and math.prod(shape_of(other)) == other.shape[-1] == x.shape[-1]
            return self._whole()._replace(bias=True) if fits and not self.bias and self.bounds == UNBOUNDED else None
        if other.value is None or other.value.size != 1 or math.isnan(limit := other.value.item()):
            return None
        return self._limited(max if isinstance(node.op, Maximum) else min, limit)

    def _limited(self, pick: Callable[[float, float], float], limit: float) -> Unfinished:
        return self._whole()._replace(bounds=(pick(self.bounds[0], limit), pick(self.bounds[1], limit)))

    def _whole(self) -> Unfinished:
        """A bias or a bound applies to a whole sum, and not to each piece's part of it."""
        return self._replace(cut=None) if self.cut and self.cut.sums else self
