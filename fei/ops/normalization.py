"""Normalization layers."""

import warnings
from collections.abc import Sequence

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.op import ACTIVE_TRACER, Op, Role, Slot, function, tracer
from fei.graph.types import Shape, TensorType, one_axis
from fei.graph.validation import number, whole
from fei.graph.variable import Input
from fei.ops.base.reshape import along, filled_like, reshape
from fei.ops.base.size import length, product
from fei.ops.base.variables import layer
from fei.ops.math.exponential import sqrt
from fei.ops.math.matmul import check_parameters
from fei.ops.math.reduction import mean

ONES = '["one", {}]'
GAMMA, BETA = Slot("gamma", Role.BIAS, ONES), Slot("beta", Role.BIAS)


class Standardize(Op):
    """x with mean 0 and variance 1 over some axes, then that mean and variance.

    The statistics are outputs with gradients of their own. Treating them as constants in the gradient rule
    would pass a first-order check and be wrong at second order.
    """

    axes: tuple[int, ...]
    eps: float
    operands = "float"
    output_count = 3

    def infer(self, x: Symbol) -> tuple[TensorType, ...]:
        context = ACTIVE_TRACER.get()
        if context and context.checked and context.origin and all(x.shape[axis] == 1 for axis in self.axes):
            warnings.warn(
                f"{context.layer} at {context.origin.location or 'a loaded graph'} normalizes single values, in an "
                f"input of shape {x.shape}. It gives only its shift, and passes no gradient back. "
                "A batch norm needs several rows on each worker: raise batch_size, or set drop_last=True.",
                stacklevel=1,
            )
        reduced = TensorType(tuple(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)), x.dtype)
        return TensorType(x.shape, x.dtype), reduced, reduced

    def expand(self, x: Symbol) -> tuple[Symbol, ...]:
        centre = self.mean(x)
        variance = self.mean((x - centre) * (x - centre))
        return (x - centre) * self.scale(variance), centre, variance

    def gradient(self, heads: Sequence[Symbol | None], outputs: Sequence[Symbol], x: Symbol) -> Symbol:
        (head, for_centre, for_variance), (y, centre, variance) = heads, outputs
        count = product([length(x, axis) for axis in self.axes])
        if head is None:
            total = filled_like(x, 0)
        else:
            total = (head - self.mean(head) - y * self.mean(head * y)) * self.scale(variance)
        if for_centre is not None:
            total += for_centre / count
        if for_variance is not None:
            total += (x - centre) * (for_variance * 2 / count)
        return total

    def mean(self, x: Symbol) -> Symbol:
        return mean(x, self.axes, keepdims=True)

    def scale(self, variance: Symbol) -> Symbol:
        return 1 / sqrt(variance + self.eps)


class ApplyStatistics(Op):
    """Batch norm with given statistics."""

    axis: int
    eps: float

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol, centre: Symbol, variance: Symbol) -> Symbol:
        centre, scale, beta = (
            along(each, self.axis, x.ndim) for each in (centre, gamma / sqrt(variance + self.eps), beta)
        )
        return (x - centre) * scale + beta

    def can_emit(self, *inputs: Symbol) -> bool:
        return self.axis == 1

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("BatchNormalization", *inputs, epsilon=self.eps)


class BatchNorm(Op, kind="batch_norm"):
    axis: int = 1
    momentum: float = 0.9
    eps: float = 1e-5
    operands = "float"
    slots = (None, GAMMA, BETA, Slot("running_mean", Role.STATISTIC), Slot("running_var", Role.STATISTIC, ONES))

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        return [] if x is None else [None, *[(x.shape[one_axis(self.axis, x.ndim)],)] * 4]

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol, running_mean: Symbol, running_var: Symbol) -> Symbol:
        check_parameters(self, [x, gamma, beta, running_mean, running_var])
        context, axis = tracer(), one_axis(self.axis, x.ndim)
        if not context.train or context.origin in context.frozen:
            return ApplyStatistics(axis, self.eps)(x, gamma, beta, running_mean, running_var)
        # The runtime's own training mode can overwrite its inputs, so this is composed.
        y, *statistics = Standardize(tuple(each for each in range(x.ndim) if each != axis), self.eps).apply(x)
        for running, batch in zip((running_mean, running_var), statistics, strict=True):
            if not isinstance(running.node.op, Input):
                raise ShapeNotAgree("its running statistics must be variables of its input's dtype")
            latest = context.updates.get(running, running)  # a shared layer updates once for each use
            context.updates[running] = latest * self.momentum + reshape(batch, -1) * (1 - self.momentum)
        return y * along(gamma, axis, x.ndim) + along(beta, axis, x.ndim)


@function
def batch_norm(
    x: Operand,
    *,
    axis: int = 1,
    momentum: float = 0.9,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    running_mean: Symbol | None = None,
    running_var: Symbol | None = None,
    name: str | None = None,
) -> Symbol:
    """Normalize each channel: by the batch's statistics in training, and by the running ones otherwise.

    running = momentum * running + (1 - momentum) * batch, with the biased variance.
    """
    op = BatchNorm(whole(axis, "axis"), number(momentum, "momentum", 0, 1), number(eps, "eps", 0))
    return layer(op, [x], [gamma, beta, running_mean, running_var], name)[0]
