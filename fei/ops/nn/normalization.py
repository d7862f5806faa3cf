"""Batch, layer, RMS, group and instance normalization. Only batch norm keeps running statistics."""

from collections.abc import Sequence

from fei.errors import ShapeError, warn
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
    """Normalizes x to mean 0 and variance 1 over some axes. Returns the result, the mean and the variance.

    The statistics are outputs with their own gradients. Treating them as constants in the VJP would be correct at
    first order, but wrong at second order.
    """

    axes: tuple[int, ...]
    eps: float
    operands = "float"
    output_count = 3

    def infer(self, x: Symbol) -> tuple[TensorType, ...]:
        context = ACTIVE_TRACER.get()
        is_single = all(x.shape[axis] == 1 for axis in self.axes)
        if is_single and isinstance(context, Tracer) and context.checked and context.origin:
            warn(
                f"{context.layer} at {context.origin.location or 'a loaded graph'} normalizes single values, in an "
                f"input of shape {x.shape}. It gives only its shift, and passes no gradient back. "
                "A batch norm needs several rows on each worker: raise batch_size, or set drop_last=True."
            )
        reduced = TensorType(tuple(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)), x.dtype)
        return TensorType(x.shape, x.dtype), reduced, reduced

    def expand(self, x: Symbol) -> tuple[Symbol, ...]:
        center = self.mean(x)
        variance = self.mean((x - center) * (x - center))
        return (x - center) * self.scale(variance), center, variance

    def gradient(self, cotangents: Sequence[Symbol | None], outputs: Sequence[Symbol], x: Symbol) -> Symbol:
        (dy, dcenter, dvariance), (y, center, variance) = cotangents, outputs
        count = product([length(x, axis) for axis in self.axes])
        dx = filled_like(x, 0) if dy is None else (dy - self.mean(dy) - y * self.mean(dy * y)) * self.scale(variance)
        if dcenter is not None:
            dx += dcenter / count
        if dvariance is not None:
            dx += (x - center) * (dvariance * 2 / count)
        return dx

    def mean(self, x: Symbol) -> Symbol:
        return mean(x, self.axes, keepdims=True)

    def scale(self, variance: Symbol) -> Symbol:
        return 1 / sqrt(variance + self.eps)


class ApplyStatistics(Op):
    """Batch norm in inference mode, with the mean and variance as inputs."""

    axis: int
    eps: float

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol, center: Symbol, variance: Symbol) -> Symbol:
        vectors = center, gamma / sqrt(variance + self.eps), beta
        center, scale, beta = (along(vector, self.axis, x.ndim) for vector in vectors)
        return (x - center) * scale + beta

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
        if not context.trains_layer:
            return ApplyStatistics(axis, self.eps)(x, gamma, beta, running_mean, running_var)
        # ONNX Runtime's training mode can overwrite its inputs, so this is decomposed.
        y, *statistics = Standardize(tuple(other for other in range(x.ndim) if other != axis), self.eps).apply(x)
        for running, batch in zip((running_mean, running_var), statistics, strict=True):
            if not isinstance(running.node.op, Input):
                raise ShapeError("its running statistics must be variables of its input's dtype")
            latest = context.updates.get(running, running)  # a shared layer updates once for each use
            context.updates[running] = latest * self.momentum + reshape(batch, -1) * (1 - self.momentum)
        return y * along(gamma, axis, x.ndim) + along(beta, axis, x.ndim)


class FeatureNorm(Op):
    """Base class for norms whose parameters have the shape of the normalized axes."""

    axis: int | tuple[int, ...] = -1
    eps: float = 1e-5
    operands = "float"

    def axes(self, x: Symbol) -> tuple[int, ...]:
        return tuple(sorted(some_axes(self.axis, x.ndim)))

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        return [] if x is None else [None, *[tuple(x.shape[axis] for axis in self.axes(x))] * len(parameters)]

    def broadcast(self, parameter: Symbol, x: Symbol) -> Symbol:
        """Reshape a parameter so that it broadcasts against x."""
        axes = self.axes(x)
        return reshape(parameter, [length(x, axis) if axis in axes else 1 for axis in range(axes[0], x.ndim)])


class LayerNorm(FeatureNorm, kind="layer_norm"):
    slots = (None, GAMMA, BETA)

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, gamma] if beta is None else [x, gamma, beta])
        y = Standardize(self.axes(x), self.eps)(x) * self.broadcast(gamma, x)
        return y if beta is None else y + self.broadcast(beta, x)

    def can_emit(self, *inputs: Symbol) -> bool:
        x, axes = inputs[0], self.axes(inputs[0])
        return x.dtype != FLOAT64 and axes == tuple(range(axes[0], x.ndim))

    def emit(self, onnx: Emitter, x: Symbol, *parameters: Symbol) -> str:
        return onnx.node("LayerNormalization", x, *parameters, axis=self.axes(x)[0] - x.ndim, epsilon=self.eps)


class RMSNorm(FeatureNorm, kind="rms_norm"):
    slots = (None, GAMMA)

    def expand(self, x: Symbol, gamma: Symbol) -> Symbol:
        check_parameters(self, [x, gamma])
        return x * (1 / sqrt(mean(x * x, self.axes(x), keepdims=True) + self.eps)) * self.broadcast(gamma, x)


class ChannelNorm(Op):
    """Base class for per-sample norms of (batch, channels, ...), whose parameters have the shape (channels,)."""

    eps: float = 1e-5
    operands = "float"
    slots = (None, GAMMA, BETA)

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        if x is not None and x.ndim < 2:
            raise ShapeError("it must start with the axes (batch, channels)")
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
            raise ShapeError(f"{self.groups} groups must divide its {channels} channels")
        grouped = reshape(x, (batch, self.groups, channels // self.groups, product(image)))
        return reshape(Standardize((2, 3), self.eps)(grouped), lengths(x))


class InstanceNorm(ChannelNorm, kind="instance_norm"):
    def standardize(self, x: Symbol) -> Symbol:
        if x.ndim < 3:
            raise ShapeError("it must be (batch, channels) followed by spatial axes")
        return Standardize(tuple(range(2, x.ndim)), self.eps)(x)

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and len(inputs) == 3

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        return onnx.node("InstanceNormalization", *inputs, epsilon=self.eps)


def _check_axes(axis: int | Sequence[int]) -> int | tuple[int, ...]:
    axes = check_ints(axis, "axis")
    require(axes != (), "axis must name at least one axis.")
    return axes


def _check_gamma(gamma: Operand | None) -> Operand | None:
    """Reject `gamma=False`: the parameters are positional, so beta would be taken for gamma."""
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
    """Batch normalization: by the batch's statistics in training, and by the running statistics in inference.

    Args:
        x: A tensor with its channels on `axis`. The statistics are over all other axes.
        axis: The channel axis.
        momentum: running = momentum * running + (1 - momentum) * batch, with the biased variance.
        eps: Added to the variance.
        gamma: A value to use instead of creating the scale.
        beta: A value to use instead of creating the shift.
        running_mean: A variable to use instead of creating the running mean.
        running_var: A variable to use instead of creating the running variance.

    Parameters created:
        <name>.gamma, <name>.beta: (channels,), initially 1 and 0, without weight decay.
        <name>.running_mean, <name>.running_var: (channels,) auxiliary states, initially 0 and 1.

    Returns:
        The shape of x.

    Example:
        >>> y = sym.batch_norm(sym.variable("x", shape=(8, 3, 4, 4)), name="bn")
        >>> y.list_arguments(), y.list_auxiliary_states()
        (['x', 'bn.gamma', 'bn.beta'], ['bn.running_mean', 'bn.running_var'])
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
    """Layer normalization: (x - mean) / sqrt(variance + eps) * gamma + beta, with the biased variance.

    Args:
        x: Any float tensor, such as (batch, time, features).
        axis: The axis or axes to normalize over.
        eps: Added to the variance.
        gamma: A value to use instead of creating the scale.
        beta: A value to use instead of creating the shift, or False for no shift.

    Parameters created:
        <name>.gamma, <name>.beta: The shape of the normalized axes, in their order in x. Initially 1 and 0, without
            weight decay.

    Returns:
        The shape of x.

    Example:
        >>> sym.layer_norm(sym.variable("x"), name="ln").infer_shape(x=(8, 5, 16)).arguments
        {'x': (8, 5, 16), 'ln.gamma': (16,), 'ln.beta': (16,)}
    """
    return layer(LayerNorm(_check_axes(axis), check_number(eps, "eps", 0)), [x], [_check_gamma(gamma), beta], name)[0]


@function
def rms_norm(
    x: Operand,
    *,
    axis: int | Sequence[int] = -1,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """Root mean square normalization: x / sqrt(mean(x²) + eps) * gamma.

    Args:
        x: Any float tensor, such as (batch, time, features).
        axis: The axis or axes to normalize over.
        eps: Added to the mean square.
        gamma: A value to use instead of creating the scale.

    Parameters created:
        <name>.gamma: The shape of the normalized axes, initially 1, without weight decay.

    Returns:
        The shape of x.

    Example:
        >>> sym.rms_norm(sym.variable("x"), name="rms").infer_shape(x=(8, 5, 16)).arguments
        {'x': (8, 5, 16), 'rms.gamma': (16,)}
    """
    return layer(RMSNorm(_check_axes(axis), check_number(eps, "eps", 0)), [x], [_check_gamma(gamma)], name)[0]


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
    """Group normalization: normalize each sample over each group of adjacent channels and all spatial axes.

    Args:
        x: (batch, channels, ...).
        groups: The number of groups. It must divide `channels`.
        eps: Added to the variance.
        gamma: A value to use instead of creating the scale.
        beta: A value to use instead of creating the shift, or False for no shift.

    Parameters created:
        <name>.gamma, <name>.beta: (channels,), initially 1 and 0, without weight decay.

    Returns:
        The shape of x.

    Example:
        >>> sym.group_norm(sym.variable("x"), 2, name="gn").infer_shape(x=(8, 6, 4, 4)).arguments
        {'x': (8, 6, 4, 4), 'gn.gamma': (6,), 'gn.beta': (6,)}
    """
    op = GroupNorm(check_number(eps, "eps", 0), check_int(groups, "groups", 1))
    return layer(op, [x], [_check_gamma(gamma), beta], name)[0]


@function
def instance_norm(
    x: Operand,
    *,
    eps: float = 1e-5,
    gamma: Operand | None = None,
    beta: bool | Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """Instance normalization: normalize each channel of each sample over its spatial axes.

    Args:
        x: (batch, channels, *spatial).
        eps: Added to the variance.
        gamma: A value to use instead of creating the scale.
        beta: A value to use instead of creating the shift, or False for no shift.

    Parameters created:
        <name>.gamma, <name>.beta: (channels,), initially 1 and 0, without weight decay.

    Returns:
        The shape of x.

    Example:
        >>> sym.instance_norm(sym.variable("x"), name="norm").infer_shape(x=(8, 3, 4, 4)).arguments
        {'x': (8, 3, 4, 4), 'norm.gamma': (3,), 'norm.beta': (3,)}
    """
    return layer(InstanceNorm(check_number(eps, "eps", 0)), [x], [_check_gamma(gamma), beta], name)[0]
