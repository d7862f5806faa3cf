"""Activation functions."""

import math
from collections.abc import Callable

from fei import sym
from fei.formats.from_onnx.converters.legacy import aligned
from fei.formats.from_onnx.converters.matmul import scaled
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import one_axis
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import along, reshape
from fei.ops.base.size import length, lengths, product
from fei.ops.math.logic import where
from fei.ops.tensor.creation import Iota

_PLAIN: dict[str, Callable[[Symbol], Symbol]] = {
    "Relu": lambda x: sym.relu(x) if x.dtype.kind == "f" else sym.maximum(x, cast(0, x.dtype)),
    "Sigmoid": sym.sigmoid,
    "Softplus": sym.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "HardSwish": sym.hard_swish,
    "Mish": lambda x: x * sym.tanh(sym.softplus(x)),
}


@converts(*_PLAIN)
def _plain(node: NodeDef, x: Symbol) -> Symbol:
    return _PLAIN[node.op_type](x)


@converts("LeakyRelu")
def _leaky_relu(node: NodeDef, x: Symbol) -> Symbol:
    return sym.leaky_relu(x, node.get("alpha", 0.01))


@converts("PRelu")
def _prelu(node: NodeDef, x: Symbol, slope: Symbol) -> Symbol:
    return where(x > 0, x, where(x > 0, cast(0, x.dtype), x) * aligned(node, x, slope))


@converts("ThresholdedRelu")
def _thresholded_relu(node: NodeDef, x: Symbol) -> Symbol:
    return where(x > node.get("alpha", 1.0), x, 0)


@converts("Shrink")
def _shrink(node: NodeDef, x: Symbol) -> Symbol:
    edge, bias = node.get("lambd", 0.5), node.get("bias", 0.0)
    return cast(where(x < -edge, x + bias, where(x > edge, x - bias, 0)), x.dtype)


@converts("Elu")
def _elu(node: NodeDef, x: Symbol) -> Symbol:
    return sym.elu(x, node.get("alpha", 1.0))


@converts("Celu")
def _celu(node: NodeDef, x: Symbol) -> Symbol:
    alpha: float = node.get("alpha", 1.0)
    return where(x > 0, x, alpha * sym.expm1(where(x > 0, 0, x) / alpha))


@converts("Selu")
def _selu(node: NodeDef, x: Symbol) -> Symbol:
    if not node.attributes:
        return sym.selu(x)
    return scaled(sym.elu(x, node.get("alpha", 1.6732632423543772)), node.get("gamma", 1.0507009873554805))


@converts("HardSigmoid")
def _hard_sigmoid(node: NodeDef, x: Symbol) -> Symbol:
    alpha, beta = node.get("alpha", 0.2), node.get("beta", 0.5)
    is_default = math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5
    return sym.hard_sigmoid(x) if is_default else sym.clip(x * alpha + beta, 0, 1)


@converts("Gelu", "GeGLU")
def _gelu(node: NodeDef, x: Symbol, value: Symbol | None = None) -> Symbol:
    y = sym.gelu(x, node.get("approximate", "none"))
    return y if value is None else y * value


@converts("Swish", "SwiGLU")
def _swish(node: NodeDef, x: Symbol, value: Symbol | None = None) -> Symbol:
    alpha = node.get("alpha", 1.0)
    y = sym.silu(x) if alpha == 1 else x * sym.sigmoid(x * alpha)
    return y if value is None else y * value


def _hardmax(x: Symbol, axis: int) -> Symbol:
    return cast(along(Iota()(length(x, axis)), axis, x.ndim) == sym.argmax(x, axis, keepdims=True), x.dtype)


def precise_log_softmax(x: Symbol, axis: int) -> Symbol:
    """Log-sym.softmax that stays accurate for a probability near 1, as sym.log1p of minus the other classes' sum."""
    logs = sym.log_softmax(x, axis)
    is_likely = logs > -0.5
    others = where(is_likely, 0, sym.exp(logs)).sum(axis, keepdims=True)
    return where(is_likely, sym.log1p(-sym.minimum(others, 0.5)), logs)


_OVER_CLASSES: dict[str, Callable[[Symbol, int], Symbol]] = {
    "Softmax": sym.softmax,
    "LogSoftmax": precise_log_softmax,
    "Hardmax": _hardmax,
}


@converts(*_OVER_CLASSES)
def _over_classes(node: NodeDef, x: Symbol) -> Symbol:
    apply, axis = _OVER_CLASSES[node.op_type], one_axis(node.get("axis", -1 if node.opset >= 13 else 1), x.ndim)
    if node.opset >= 13:
        return apply(x, axis)
    shape = lengths(x)  # older opsets flatten all the axes from `axis` on
    return reshape(apply(reshape(x, [*shape[:axis], product(shape[axis:])]), axis), shape)
