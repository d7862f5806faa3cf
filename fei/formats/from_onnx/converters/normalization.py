"""Normalization."""

from fei.formats.from_onnx.converters.registry import Call, Unconverted, converts
from fei.graph.core import Symbol
from fei.graph.tracer import tracer
from fei.graph.types import FLOAT32, one_axis, some_axes
from fei.graph.variable import Input
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import length
from fei.ops.math.exponential import power, sqrt
from fei.ops.math.logic import where
from fei.ops.math.reduction import mean
from fei.ops.math.statistics import norm, std
from fei.ops.nn.normalization import (
    ApplyStatistics,
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    RMSNorm,
    Standardize,
)
from fei.ops.tensor.slicing import pad_axes, slice_axis


@converts("BatchNormalization")
def _batch_norm(call: Call, x: Symbol, gamma: Symbol, beta: Symbol, *running: Symbol) -> tuple[Symbol, ...]:
    """It follows fei's mode, whichever the file was saved in. Statistics that are not variables stay fixed."""
    if not call.get("spatial", 1):
        raise Unconverted("spatial=0")
    eps, images = call.get("epsilon", 1e-5), reshape(x, (-1, 1)) if x.ndim == 1 else x
    gamma, beta = cast(gamma, x.dtype), cast(beta, x.dtype)
    if all(isinstance(each.node.op, Input) and each.dtype == x.dtype for each in running):
        y = BatchNorm(1, call.get("momentum", 0.9), eps)(images, gamma, beta, *running)
    else:
        y = ApplyStatistics(1, eps)(images, gamma, beta, *(cast(each, x.dtype) for each in running))
    y = reshape(y, -1) if x.ndim == 1 else y
    if call.outputs == 1:
        return (y,)
    latest = [tracer().updates.get(each, each) for each in running]
    # Before opset 14 the batch's own statistics follow.
    _, *batch = Standardize((0, *range(2, images.ndim)), eps).apply(images)
    return y, *latest, *(reshape(each, -1) for each in batch)


@converts("InstanceNormalization")
def _instance_norm(call: Call, x: Symbol, gamma: Symbol, beta: Symbol) -> Symbol:
    return InstanceNorm(call.get("epsilon", 1e-5))(x, gamma, beta)


@converts("GroupNormalization")
def _group_norm(call: Call, x: Symbol, *parameters: Symbol) -> Symbol:
    groups, channels = call.get("num_groups"), length(x, 1)
    if parameters[0].shape == (groups,):  # opset 18 has one scale and bias for each group
        columns = (reshape(each, (groups, 1)) for each in parameters)
        parameters = tuple(reshape(broadcast_to(each, (groups, channels // groups)), -1) for each in columns)
    return GroupNorm(call.get("epsilon", 1e-5), groups)(x, *parameters)


def _trailing_axes(call: Call, x: Symbol) -> tuple[int, ...]:
    return tuple(range(one_axis(call.get("axis", -1), x.ndim), x.ndim))


@converts("LayerNormalization")
def _layer_norm(call: Call, x: Symbol, gamma: Symbol, beta: Symbol | None = None) -> tuple[Symbol, ...]:
    axes, eps = _trailing_axes(call, x), call.get("epsilon", 1e-5)
    parameters = [gamma] if beta is None else [gamma, beta]
    if all(each.shape == x.shape[axes[0] :] for each in parameters):
        y = LayerNorm(axes, eps)(x, *parameters)
    else:
        y = sum(parameters[1:], Standardize(axes, eps)(x) * gamma)
    if call.outputs == 1:
        return (y,)
    _, centre, variance = Standardize(axes, eps).apply(x)
    return y, cast(centre, FLOAT32), cast(1 / sqrt(variance + eps), FLOAT32)


# The runtime's optimizer writes the second name into the standard domain.
@converts("RMSNormalization", "SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def _rms_norm(call: Call, x: Symbol, gamma: Symbol) -> tuple[Symbol, ...]:
    axes, eps = _trailing_axes(call, x), call.get("epsilon", 1e-5)
    factor = 1 / sqrt(mean(x * x, axes, keepdims=True) + eps)
    y = RMSNorm(axes, eps)(x, gamma) if gamma.shape == x.shape[axes[0] :] else x * factor * gamma
    return cast(y, gamma.dtype), cast(factor, FLOAT32)


@converts("LpNormalization")
def _lp_norm(call: Call, x: Symbol) -> Symbol:
    size = norm(x, ord=call.get("p", 2), axis=call.get("axis", -1), keepdims=True)
    return x / where(size == 0, 1, size)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(call: Call, x: Symbol) -> Symbol:
    axes = some_axes(call.get("axes", (0, 2, 3)) or None, x.ndim)
    return (x - mean(x, axes, keepdims=True)) / (std(x, axes, keepdims=True) + float(call.get("epsilon", 1e-9)))


@converts("LRN")
def _local_response_norm(call: Call, x: Symbol) -> Symbol:
    size: int = call.get("size")
    squares = pad_axes(x * x, {1: ((size - 1) // 2, size // 2)})
    first, *others = (slice_axis(squares, 1, start, length(x, 1)) for start in range(size))
    alpha, beta, bias = (float(call.get(*each)) for each in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1)))
    total: Symbol = sum(others, first)
    return x * power(total * (alpha / size) + bias, -beta)
