"""Normalization within each sample. These layers keep no running statistics, so training and prediction agree."""

import warnings
from collections.abc import Sequence

from fei.errors import ShapeNotAgree
from fei.graph.core import ACTIVE_TRACER, Op, Operand, Role, Slot, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.tracer import Tracer, tracer
from fei.graph.types import FLOAT64, Shape, TensorType, one_axis, some_axes
from fei.graph.validation import check_int, check_ints, check_number
from fei.graph.variable import Input
from fei.ops.base.reshape import along, filled_like, reshape
from fei.ops.base.size import length, lengths, product
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math.exponential import sqrt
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
        if (
            isinstance(context, Tracer)
            and context.checked
            and context.origin
            and all(x.shape[axis] == 1 for axis in self.axes)
        ):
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


class FeatureNorm(Op):
    """A norm whose parameters have one element for each place along the axes that it normalizes."""

    axis: int | tuple[int, ...] = -1
    eps: float = 1e-5
    operands = "float"

    def axes(self, x: Symbol) -> tuple[int, ...]:
        return tuple(sorted(some_axes(self.axis, x.ndim)))

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        return [] if x is None else [None, *[tuple(x.shape[axis] for axis in self.axes(x))] * len(parameters)]

    def spread(self, parameter: Symbol, x: Symbol) -> Symbol:
        """A parameter in a shape that broadcasts against x."""
        axes = self.axes(x)
        return reshape(parameter, [length(x, axis) if axis in axes else 1 for axis in range(axes[0], x.ndim)])


class LayerNorm(FeatureNorm, kind="layer_norm"):
    slots = (None, GAMMA, BETA)

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, gamma] if beta is None else [x, gamma, beta])
        y = Standardize(self.axes(x), self.eps)(x) * self.spread(gamma, x)
        return y if beta is None else y + self.spread(beta, x)

    def can_emit(self, *inputs: Symbol) -> bool:
        x, axes = inputs[0], self.axes(inputs[0])
        return x.dtype != FLOAT64 and axes == tuple(range(axes[0], x.ndim))

    def emit(self, onnx: Emitter, x: Symbol, *parameters: Symbol) -> str:
        return onnx.node("LayerNormalization", x, *parameters, axis=self.axes(x)[0] - x.ndim, epsilon=self.eps)


class RMSNorm(FeatureNorm, kind="rms_norm"):
    slots = (None, GAMMA)

    def expand(self, x: Symbol, gamma: Symbol) -> Symbol:
        check_parameters(self, [x, gamma])
        return x * (1 / sqrt(mean(x * x, self.axes(x), keepdims=True) + self.eps)) * self.spread(gamma, x)


class ChannelNorm(Op):
    """A norm of (batch, channels, ...) whose parameters have one element for each channel."""

    eps: float = 1e-5
    operands = "float"
    slots = (None, GAMMA, BETA)

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        if x is not None and x.ndim < 2:
            raise ShapeNotAgree("it must start with the axes (batch, channels)")
        return [] if x is None else [None, *[(x.shape[1],)] * len(parameters)]

    def standardize(self, x: Symbol) -> Symbol:
        raise NotImplementedError

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, gamma] if beta is None else [x, gamma, beta])
        y = self.standardize(x) * along(gamma, 1, x.ndim)
        return y if beta is None else y + along(beta, 1, x.ndim)


class GroupNorm(ChannelNorm, kind="group_norm"):
    groups: int = 1

    def standardize(self, x: Symbol) -> Symbol:
        batch, channels, *image = lengths(x)
        if isinstance(channels, int) and channels % self.groups:
            raise ShapeNotAgree(f"{self.groups} groups must divide its {channels} channels")
        grouped = reshape(x, (batch, self.groups, channels // self.groups, product(image)))
        return reshape(Standardize((2, 3), self.eps)(grouped), lengths(x))


class InstanceNorm(ChannelNorm, kind="instance_norm"):
    def standardize(self, x: Symbol) -> Symbol:
        if x.ndim < 3:
            raise ShapeNotAgree("it must be (batch, channels) followed by spatial axes")
        return Standardize(tuple(range(2, x.ndim)), self.eps)(x)

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and len(inputs) == 3

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("InstanceNormalization", *inputs, epsilon=self.eps)


def _some(axis: int | Sequence[int]) -> int | tuple[int, ...]:
    axes = check_ints(axis, "axis")
    require(axes != (), "axis must name at least one axis.")
    return axes


def _scale(gamma: Operand | None) -> Operand | None:
    """Leaving gamma out would move beta into its place."""
    require(gamma is not False, "gamma cannot be left out. For no scaling, give it an array of ones.")
    return gamma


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
    op = BatchNorm(check_int(axis, "axis"), check_number(momentum, "momentum", 0, 1), check_number(eps, "eps", 0))
    return layer(op, [x], [gamma, beta, running_mean, running_var], name)[0]


@function
def layer_norm(
    x: Operand,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    beta: bool | Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """(x - mean) / sqrt(variance + eps) * gamma + beta, with the mean and biased variance over one or more axes.

    `gamma` and `beta` have the lengths of those axes, in the order that x has them. `beta=False` leaves it out.
    """
    return layer(LayerNorm(_some(axis), check_number(eps, "eps", 0)), [x], [_scale(gamma), beta], name)[0]


@function
def rms_norm(
    x: Operand,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """x / sqrt(mean(x²) + eps) * gamma, over one or more axes. `gamma` has the lengths of those axes."""
    return layer(RMSNorm(_some(axis), check_number(eps, "eps", 0)), [x], [_scale(gamma)], name)[0]


@function
def group_norm(
    x: Operand,
    groups: int,
    *,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    beta: bool | Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """Normalize each sample of (batch, channels, ...) over each group of neighboring channels and all later axes.

    `gamma` and `beta` have one element for each channel.
    """
    op = GroupNorm(check_number(eps, "eps", 0), check_int(groups, "groups", 1))
    return layer(op, [x], [_scale(gamma), beta], name)[0]


@function
def instance_norm(
    x: Operand,
    *,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    beta: bool | Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """Normalize each channel of each sample over its spatial axes, then apply the channel's `gamma` and `beta`."""
    return layer(InstanceNorm(check_number(eps, "eps", 0)), [x], [_scale(gamma), beta], name)[0]
