"""Activation functions."""

import math
from collections.abc import Callable

from fei.formats.from_onnx.converters.legacy import aligned
from fei.formats.from_onnx.converters.matmul import scaled
from fei.formats.from_onnx.converters.registry import Call, converts
from fei.graph.core import Symbol
from fei.graph.types import one_axis
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import along, reshape
from fei.ops.base.size import length, lengths, product
from fei.ops.math.arithmetic import clip, maximum, minimum
from fei.ops.math.exponential import exp, expm1, log1p
from fei.ops.math.hyperbolic import tanh
from fei.ops.math.logic import where
from fei.ops.nn.activation import (
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_softmax,
    relu,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.sorting import argmax

_PLAIN: dict[str, Callable[[Symbol], Symbol]] = {
    "Relu": lambda x: relu(x) if x.dtype.kind == "f" else maximum(x, cast(0, x.dtype)),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "HardSwish": hard_swish,
    "Mish": lambda x: x * tanh(softplus(x)),
}


@converts(*_PLAIN)
def _plain(call: Call, x: Symbol) -> Symbol:
    return _PLAIN[call.op_type](x)


@converts("LeakyRelu")
def _leaky_relu(call: Call, x: Symbol) -> Symbol:
    return leaky_relu(x, call.get("alpha", 0.01))


@converts("PRelu")
def _prelu(call: Call, x: Symbol, slope: Symbol) -> Symbol:
    return where(x > 0, x, where(x > 0, cast(0, x.dtype), x) * aligned(call, x, slope))


@converts("ThresholdedRelu")
def _thresholded_relu(call: Call, x: Symbol) -> Symbol:
    return where(x > call.get("alpha", 1.0), x, 0)


@converts("Shrink")
def _shrink(call: Call, x: Symbol) -> Symbol:
    edge, bias = call.get("lambd", 0.5), call.get("bias", 0.0)
    return cast(where(x < -edge, x + bias, where(x > edge, x - bias, 0)), x.dtype)


@converts("Elu")
def _elu(call: Call, x: Symbol) -> Symbol:
    return elu(x, call.get("alpha", 1.0))


@converts("Celu")
def _celu(call: Call, x: Symbol) -> Symbol:
    alpha: float = call.get("alpha", 1.0)
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha))


@converts("Selu")
def _selu(call: Call, x: Symbol) -> Symbol:
    if not call.attributes:
        return selu(x)
    return scaled(elu(x, call.get("alpha", 1.6732632423543772)), call.get("gamma", 1.0507009873554805))


@converts("HardSigmoid")
def _hard_sigmoid(call: Call, x: Symbol) -> Symbol:
    alpha, beta = call.get("alpha", 0.2), call.get("beta", 0.5)
    return hard_sigmoid(x) if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5 else clip(x * alpha + beta, 0, 1)


@converts("Gelu", "GeGLU")
def _gelu(call: Call, x: Symbol, value: Symbol | None = None) -> Symbol:
    y = gelu(x, call.get("approximate", "none"))
    return y if value is None else y * value


@converts("Swish", "SwiGLU")
def _swish(call: Call, x: Symbol, value: Symbol | None = None) -> Symbol:
    alpha = call.get("alpha", 1.0)
    y = silu(x) if alpha == 1 else x * sigmoid(x * alpha)
    return y if value is None else y * value


def _hardmax(x: Symbol, axis: int) -> Symbol:
    return cast(along(Iota()(length(x, axis)), axis, x.ndim) == argmax(x, axis, keepdims=True), x.dtype)


def precise_log_softmax(x: Symbol, axis: int) -> Symbol:
    """A probability near 1 has lost the digits of its tiny logarithm, but the other classes still have them."""
    logs = log_softmax(x, axis)
    is_likely = logs > -0.5
    others = where(is_likely, 0, exp(logs)).sum(axis, keepdims=True)
    return where(is_likely, log1p(-minimum(others, 0.5)), logs)


_OVER_CLASSES: dict[str, Callable[[Symbol, int], Symbol]] = {
    "Softmax": softmax,
    "LogSoftmax": precise_log_softmax,
    "Hardmax": _hardmax,
}


@converts(*_OVER_CLASSES)
def _over_classes(call: Call, x: Symbol) -> Symbol:
    apply, axis = _OVER_CLASSES[call.op_type], one_axis(call.get("axis", -1 if call.opset >= 13 else 1), x.ndim)
    if call.opset >= 13:
        return apply(x, axis)
    shape = lengths(x)  # older opsets take all the axes from `axis` on as one
    return reshape(apply(reshape(x, [*shape[:axis], product(shape[axis:])]), axis), shape)
