"""Dense layers, activations and normalizations."""

from typing import Literal

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_mxnet.converters.elementwise import ACTIVATIONS, DTypeName
from fei.formats.from_mxnet.converters.registry import Attrs, Ints, Shapes, Slots, converts
from fei.graph.core import Role, Slot, Symbol
from fei.graph.tracer import tracer
from fei.graph.types import element_count, one_axis, some_axes
from fei.ops.base.reshape import along, filled_like
from fei.ops.base.size import length, lengths, product
from fei.ops.nn.embedding import IDS
from fei.ops.nn.linear import FullyConnected
from fei.ops.nn.normalization import BETA, GAMMA, ApplyStatistics, BatchNorm, Standardize
from fei.ops.nn.random import hash_uniform
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.slicing import pad_axes, slice_axis

BATCH_NORMS = "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm _npx_batch_norm"
_NORM = (None, GAMMA, BETA)
_SLOPE = Slot("gamma", Role.BIAS, '["constant", {"value": 0.25}]')


def _dense_slots(attrs: Attrs) -> Slots:
    return FullyConnected.slots[: 3 - attrs.no_bias]


def _dense_shapes(attrs: Attrs, x: Symbol, *_: Symbol | None) -> Shapes:
    return [(attrs.num_hidden, element_count(x.shape[1:]) if attrs.flatten else x.shape[-1]), (attrs.num_hidden,)]


@converts("FullyConnected _npx_fully_connected", slots=_dense_slots, shapes=_dense_shapes)
def fully_connected(
    x: Symbol, weight: Symbol, *bias: Symbol, num_hidden: int, no_bias: bool = False, flatten: bool = True
) -> Symbol:
    return FullyConnected(num_hidden)(batch_flatten(x) if flatten else x, weight, *bias)


@converts("Flatten flatten _npx_batch_flatten", rearranges=True)
def batch_flatten(x: Symbol) -> Symbol:
    return sym.reshape(x, (length(x, 0), product(lengths(x)[1:])))


@converts(
    "Embedding _npx_embedding _contrib_SparseEmbedding",
    slots=(IDS, Slot("weight", Role.WEIGHT, '["uniform", {}]')),
    shapes=lambda attrs, *_: [(attrs.input_dim, attrs.output_dim)],
)
def embedding(ids: Symbol, weight: Symbol, *, input_dim: int, output_dim: int, dtype: DTypeName = "float32") -> Symbol:
    return sym.take(weight, clipped(ids, input_dim), 0)


def integer_ids(ids: Symbol) -> Symbol:
    """Truncate MXNet's float indices to int64."""
    return sym.cast(sym.stop_gradient(ids) if ids.dtype.kind == "f" else ids, "int64")


def clipped(ids: Symbol, count: int | Symbol) -> Symbol:
    """Clamp indices to the range [0, count)."""
    return sym.minimum(sym.maximum(integer_ids(ids), 0), count - 1)


@converts("Activation _npx_activation", same_shapes=True)
def activation(
    x: Symbol, *, act_type: Literal["relu", "sigmoid", "tanh", "softrelu", "softsign", "log_sigmoid", "mish"]
) -> Symbol:
    return ACTIVATIONS[act_type](x)


@converts(
    "LeakyReLU _npx_leaky_relu",
    slots=lambda attrs: (None, _SLOPE) if attrs.act_type == "prelu" else (None,),
    # Gluon shares one slope between all channels.
    shapes=lambda attrs, x, gamma=None: [x.shape[1:2] or (1,) if gamma is None else None],
)
def leaky_relu(
    x: Symbol,
    *gamma: Symbol,
    act_type: Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Symbol:
    match act_type:
        case "prelu":
            return sym.where(x > 0, x, x * (along(gamma[0], 1, x.ndim) if gamma[0].ndim == 1 < x.ndim else gamma[0]))
        case "rrelu":
            share = hash_uniform(lengths(x)) if tracer().train else 0.5
            return sym.where(x > 0, x, x * (lower_bound + share * (upper_bound - lower_bound)))
        case "leaky":
            return sym.leaky_relu(x, slope)
        case "elu":
            return sym.elu(x, slope)
    return sym.selu(x) if act_type == "selu" else sym.gelu(x)


@converts("Dropout _npx_dropout", same_shapes=True)
def dropout(x: Symbol, *, p: float = 0.5, mode: Literal["training", "always"] = "training", axes: Ints = ()) -> Symbol:
    if p == 0 or not (tracer().train or mode == "always"):
        return x
    shared = some_axes(axes, x.ndim)
    shape = [1 if axis in shared else size for axis, size in enumerate(lengths(x))]
    return sym.where(hash_uniform(shape) >= p, x * (1 / (1 - p)), 0)


def _logits(x: Symbol, temperature: float | None, dtype: str | None) -> Symbol:
    x = sym.cast(x, dtype) if dtype == "float64" else x
    return x if temperature is None else x / temperature


@converts("softmax _npx_softmax", slots=lambda attrs: (None, Slot("length", Role.INDEX))[: 1 + attrs.use_length])
def softmax(
    x: Symbol,
    *counts: Symbol,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeName | None = None,
    use_length: bool = False,
) -> Symbol:
    x, axis = _logits(x, temperature, dtype), one_axis(axis, x.ndim)
    if not use_length:
        return sym.softmax(x, axis)
    limits = sym.reshape(integer_ids(counts[0]), [1 if i == axis else size for i, size in enumerate(lengths(x))])
    inside = along(Iota()(length(x, axis)), axis, x.ndim) < limits
    return sym.where(inside, sym.softmax(sym.where(inside, x, -1e30), axis), 0)


@converts("log_softmax _npx_log_softmax", same_shapes=True)
def log_softmax(
    x: Symbol,
    *,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeName | None = None,
    use_length: Literal[False] = False,
) -> Symbol:
    return sym.log_softmax(_logits(x, temperature, dtype), axis)


@converts("softmin", same_shapes=True)
def softmin(x: Symbol, *, axis: int = -1, temperature: float | None = None, dtype: DTypeName | None = None) -> Symbol:
    return sym.softmax(-_logits(x, temperature, dtype), axis)


@converts("SoftmaxActivation", same_shapes=True)
def softmax_activation(x: Symbol, *, mode: Literal["instance", "channel"] = "instance") -> Symbol:
    return sym.softmax(x, 1) if mode == "channel" else sym.reshape(sym.softmax(batch_flatten(x)), lengths(x))


def _along_axis(attrs: Attrs, x: Symbol, *parameters: Symbol | None) -> Shapes:
    return [(x.shape[one_axis(getattr(attrs, "axis", 1), x.ndim)],)] * len(parameters)


@converts(BATCH_NORMS, slots=BatchNorm.slots, shapes=_along_axis)
def batch_norm(
    x: Symbol,
    gamma: Symbol,
    *rest: Symbol,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: Literal[False] = False,
    axis: int = 1,
    ndev: int = 1,  # with `key`, says which devices share their statistics
    key: object = None,
) -> Symbol:
    op = ApplyStatistics(one_axis(axis, x.ndim), eps) if use_global_stats else BatchNorm(axis, momentum, eps)
    return op(x, filled_like(gamma, 1) if fix_gamma else gamma, *rest)


@converts("LayerNorm _npx_layer_norm", slots=_NORM, shapes=_along_axis)
def layer_norm(
    x: Symbol,
    gamma: Symbol,
    beta: Symbol,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: Literal[False] = False,
) -> Symbol:
    return sym.layer_norm(x, axis=axis, eps=eps, gamma=gamma, beta=beta)


@converts("InstanceNorm", slots=_NORM, shapes=_along_axis)
def instance_norm(x: Symbol, gamma: Symbol, beta: Symbol, *, eps: float = 1e-3) -> Symbol:
    return sym.instance_norm(x, eps=eps, gamma=gamma, beta=beta)


@converts("GroupNorm", slots=_NORM, shapes=lambda attrs, *_: [(attrs.num_groups,)] * 2)
def group_norm(
    x: Symbol,
    gamma: Symbol,
    beta: Symbol,
    *,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: Literal[False] = False,
) -> Symbol:
    """MXNet's gamma and beta have one element per group, not per channel."""
    batch, channels, *image = lengths(x)
    if isinstance(channels, int) and channels % num_groups:
        raise ShapeError(f"{num_groups} groups must divide its {channels} channels")
    grouped = sym.reshape(x, (batch, num_groups, channels // num_groups * product(image)))
    return sym.reshape(Standardize((2,), eps)(grouped) * along(gamma, 1, 3) + along(beta, 1, 3), lengths(x))


@converts("L2Normalization", same_shapes=True)
def l2_normalization(
    x: Symbol, *, eps: float = 1e-10, mode: Literal["instance", "channel", "spatial"] = "instance"
) -> Symbol:
    axes = (1,) if mode == "channel" else tuple(range(1 if mode == "instance" else 2, x.ndim))
    return x / sym.sqrt((x * x).sum(axes, keepdims=True) + eps)


@converts("LRN", same_shapes=True)
def local_response_norm(x: Symbol, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2) -> Symbol:
    if nsize not in range(1, 1000, 2):
        raise ShapeError(f"nsize must be odd and below 1000, not {nsize}")
    squares = pad_axes(x * x, {1: (nsize // 2, nsize // 2)})
    first, *others = (slice_axis(squares, 1, start, length(x, 1)) for start in range(nsize))
    return x * (knorm + sum(others, first) * (alpha / nsize)) ** -beta
