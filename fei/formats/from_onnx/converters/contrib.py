"""The fused operators that ONNX Runtime's optimizer writes into transformer files."""

from fei.formats.from_onnx.converters.matmul import scaled, swapped
from fei.formats.from_onnx.converters.registry import CONVERTERS, Unconverted, converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import filled_like
from fei.ops.base.size import length
from fei.ops.math.arithmetic import clip
from fei.ops.math.exponential import sqrt
from fei.ops.nn.activation import gelu, sigmoid
from fei.ops.nn.normalization import LayerNorm, RMSNorm, Standardize
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take
from fei.ops.tensor.manipulation import moveaxis

_EPSILON = 1e-12
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Softplus", "Softsign")


def _plus(x: Symbol, bias: Symbol | None) -> Symbol:
    return x if bias is None else x + bias


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def _gelu(node: NodeDef, x: Symbol, bias: Symbol | None = None) -> Symbol:
    return gelu(_plus(x, bias))


@converts("com.microsoft.FastGelu")
def _fast_gelu(node: NodeDef, x: Symbol, bias: Symbol | None = None) -> Symbol:
    return gelu(_plus(x, bias), "tanh")


@converts("com.microsoft.QuickGelu")
def _quick_gelu(node: NodeDef, x: Symbol) -> Symbol:
    return x * sigmoid(scaled(x, node.get("alpha", 1.702)))


@converts("com.microsoft.FusedMatMul")
def _fused_matmul(node: NodeDef, a: Symbol, b: Symbol) -> Symbol:
    def arranged(x: Symbol, side: str) -> Symbol:
        x = moveaxis(x, 0, -2) if node.get(f"transBatch{side}") else x
        return swapped(x) if node.get(f"trans{side}") else x

    return scaled(arranged(a, "A") @ arranged(b, "B"), node.get("alpha", 1.0))


@converts("com.microsoft.FusedGemm", "com.microsoft.FusedConv")
def _fused(node: NodeDef, x: Symbol, weight: Symbol, bias: Symbol | None = None, skip: Symbol | None = None) -> Symbol:
    y = _plus(CONVERTERS[node.op_type.removeprefix("com.microsoft.Fused")](node, x, weight, bias), skip)
    name, listed = node.get("activation"), node.get("activation_params", ())
    if name == "Clip":
        return clip(y, listed[0], listed[1])
    if name not in _ACTIVATIONS:
        raise Unconverted(f"the activation {name}")
    settings = {key: value for key in ("alpha", "beta") if (value := node.get(f"activation_{key}")) is not None}
    settings.update(zip(("alpha", "beta"), listed, strict=False))
    activated: Symbol = CONVERTERS[name](node.as_op(name, settings), y)
    return activated


@converts("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    node: NodeDef, x: Symbol, skip: Symbol, gamma: Symbol, beta: Symbol | None = None, bias: Symbol | None = None
) -> tuple[Symbol, ...]:
    total, eps = _plus(x + skip, bias), node.get("epsilon", _EPSILON)
    _, centre, variance = Standardize((x.ndim - 1,), eps).apply(total)
    return LayerNorm(-1, eps)(total, gamma, *([] if beta is None else [beta])), centre, 1 / sqrt(variance + eps), total


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    node: NodeDef, x: Symbol, skip: Symbol, gamma: Symbol, bias: Symbol | None = None
) -> tuple[Symbol, ...]:
    total, eps = _plus(x + skip, bias), node.get("epsilon", _EPSILON)
    factor = 1 / sqrt((total * total).mean(-1, keepdims=True) + eps)
    return RMSNorm(-1, eps)(total, gamma), filled_like(factor, 0), factor, total


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(
    node: NodeDef,
    ids: Symbol,
    segment_ids: Symbol | None,
    words: Symbol,
    positions: Symbol,
    segments: Symbol | None,
    gamma: Symbol,
    beta: Symbol,
    mask: Symbol | None = None,
    position_ids: Symbol | None = None,
) -> tuple[Symbol, ...]:
    places = Iota()(length(ids, 1)) if position_ids is None else position_ids
    total = take(words, ids, 0) + take(positions, places, 0)
    if segments is not None and segment_ids is not None:
        total += take(segments, segment_ids, 0)
    counts = cast((filled_like(ids, 0) if mask is None else mask) == 1, "int64").sum(1)
    return LayerNorm(-1, node.get("epsilon", _EPSILON))(total, gamma, beta), cast(counts, "int32"), total
