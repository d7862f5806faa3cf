"""Normalization layers."""

from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.ir import NodeDef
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
from fei.ops.nn import normalization
from fei.ops.nn.normalization import ApplyStatistics, BatchNorm, LayerNorm, RMSNorm, Standardize
from fei.ops.tensor.slicing import pad_axes, slice_axis


@converts("BatchNormalization")
def _batch_norm(node: NodeDef, x: Symbol, gamma: Symbol, beta: Symbol, *running: Symbol) -> tuple[Symbol, ...]:
    """Follows fei's training mode, not the file's. Statistics that are not variables stay frozen."""
    if not node.get("spatial", 1):
        raise Unconverted("spatial=0")
    eps, images = node.get("epsilon", 1e-5), reshape(x, (-1, 1)) if x.ndim == 1 else x
    gamma, beta = cast(gamma, x.dtype), cast(beta, x.dtype)
    if all(isinstance(stat.node.op, Input) and stat.dtype == x.dtype for stat in running):
        y = BatchNorm(1, node.get("momentum", 0.9), eps)(images, gamma, beta, *running)
    else:
        y = ApplyStatistics(1, eps)(images, gamma, beta, *(cast(stat, x.dtype) for stat in running))
    y = reshape(y, -1) if x.ndim == 1 else y
    if len(node.outputs) == 1:
        return (y,)
    latest = [tracer().updates.get(stat, stat) for stat in running]
    # Before opset 14, the batch statistics are further outputs.
    _, *batch = Standardize((0, *range(2, images.ndim)), eps).apply(images)
    return y, *latest, *(reshape(stat, -1) for stat in batch)


@converts("InstanceNormalization")
def _instance_norm(node: NodeDef, x: Symbol, gamma: Symbol, beta: Symbol) -> Symbol:
    return normalization.InstanceNorm(node.get("epsilon", 1e-5))(x, gamma, beta)


@converts("GroupNormalization")
def _group_norm(node: NodeDef, x: Symbol, *parameters: Symbol) -> Symbol:
    groups, channels = node.get("num_groups"), length(x, 1)
    if parameters[0].shape == (groups,):  # opset 18 has one scale and bias for each group
        columns = (reshape(param, (groups, 1)) for param in parameters)
        parameters = tuple(reshape(broadcast_to(column, (groups, channels // groups)), -1) for column in columns)
    return normalization.GroupNorm(node.get("epsilon", 1e-5), groups)(x, *parameters)


def _trailing_axes(node: NodeDef, x: Symbol) -> tuple[int, ...]:
    return tuple(range(one_axis(node.get("axis", -1), x.ndim), x.ndim))


@converts("LayerNormalization")
def _layer_norm(node: NodeDef, x: Symbol, gamma: Symbol, beta: Symbol | None = None) -> tuple[Symbol, ...]:
    axes, eps = _trailing_axes(node, x), node.get("epsilon", 1e-5)
    parameters = [gamma] if beta is None else [gamma, beta]
    if all(param.shape == x.shape[axes[0] :] for param in parameters):
        y = LayerNorm(axes, eps)(x, *parameters)
    else:
        y = sum(parameters[1:], Standardize(axes, eps)(x) * gamma)
    if len(node.outputs) == 1:
        return (y,)
    _, centre, variance = Standardize(axes, eps).apply(x)
    return y, cast(centre, FLOAT32), cast(1 / sqrt(variance + eps), FLOAT32)


# The runtime's optimizer writes the second name into the standard domain.
@converts("RMSNormalization", "SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def _rms_norm(node: NodeDef, x: Symbol, gamma: Symbol) -> tuple[Symbol, ...]:
    axes, eps = _trailing_axes(node, x), node.get("epsilon", 1e-5)
    factor = 1 / sqrt(mean(x * x, axes, keepdims=True) + eps)
    y = RMSNorm(axes, eps)(x, gamma) if gamma.shape == x.shape[axes[0] :] else x * factor * gamma
    return cast(y, gamma.dtype), cast(factor, FLOAT32)


@converts("LpNormalization")
def _lp_norm(node: NodeDef, x: Symbol) -> Symbol:
    size = norm(x, ord=node.get("p", 2), axis=node.get("axis", -1), keepdims=True)
    return x / where(size == 0, 1, size)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(node: NodeDef, x: Symbol) -> Symbol:
    axes = some_axes(node.get("axes", (0, 2, 3)) or None, x.ndim)
    return (x - mean(x, axes, keepdims=True)) / (std(x, axes, keepdims=True) + float(node.get("epsilon", 1e-9)))


@converts("LRN")
def _local_response_norm(node: NodeDef, x: Symbol) -> Symbol:
    size: int = node.get("size")
    squares = pad_axes(x * x, {1: ((size - 1) // 2, size // 2)})
    first, *others = (slice_axis(squares, 1, start, length(x, 1)) for start in range(size))
    alpha, beta, bias = (float(node.get(*pair)) for pair in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1)))
    total: Symbol = sum(others, first)
    return x * power(total * (alpha / size) + bias, -beta)
