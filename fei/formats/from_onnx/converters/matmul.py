"""Matrix products, and dropout."""

from fei.formats.from_onnx.converters.registry import Call, converts
from fei.graph.core import Symbol
from fei.graph.tracer import tracer
from fei.graph.types import BOOL
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import lengths
from fei.ops.math.logic import where
from fei.ops.nn.linear import FullyConnected
from fei.ops.nn.random import Dropout, hash_uniform
from fei.ops.tensor.manipulation import swapaxes


def scaled(x: Symbol, factor: float) -> Symbol:
    """x times a setting that is usually 1."""
    return x if factor == 1 else x * factor


def swapped(x: Symbol) -> Symbol:
    """A stack of matrices transposed, or a vector as it is."""
    return swapaxes(x, -1, -2) if x.ndim > 1 else x


@converts("MatMul")
def _matmul(call: Call, a: Symbol, b: Symbol) -> Symbol:
    return a @ b


@converts("Gemm")
def _gemm(call: Call, a: Symbol, b: Symbol, c: Symbol | None = None) -> Symbol:
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    a = swapped(a) if call.get("transA") else a
    weight = b if call.get("transB") else b.T
    bias, units = [] if c is None or beta == 0 else [scaled(c, beta)], weight.shape[0]
    if alpha == 1 and a.dtype.kind == "f" and isinstance(units, int) and all(x.shape == (units,) for x in bias):
        return FullyConnected(units)(a, weight, *bias)
    return cast(sum(bias, scaled(a @ weight.T, alpha)), a.dtype)


@converts("Dropout")
def _dropout(call: Call, x: Symbol, ratio: Symbol | None = None, training: Symbol | None = None) -> tuple[Symbol, ...]:
    """It drops in training and only then, whichever mode the file was saved in."""
    rate = cast(call.get("ratio", 0.5), x.dtype) if ratio is None else reshape(stop_gradient(ratio), ())
    kept = hash_uniform(lengths(x)) >= rate if tracer().train else broadcast_to(True, lengths(x))
    if rate.value is not None and rate.value < 1:
        y = Dropout(float(rate.value))(x)
    else:
        y = where(kept, x / cast(where(rate < 1, 1 - rate, 1), x.dtype), 0) if tracer().train else x
    return y, cast(kept, BOOL if call.opset >= 10 else x.dtype)
