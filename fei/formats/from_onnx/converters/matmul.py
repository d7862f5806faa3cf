"""MatMul, Gemm, Det and Dropout."""

from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.tracer import tracer
from fei.graph.types import BOOL
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import lengths
from fei.ops.linalg import determinant
from fei.ops.math.logic import where
from fei.ops.nn.linear import FullyConnected
from fei.ops.nn.random import Dropout, hash_uniform
from fei.ops.tensor.manipulation import swapaxes


def scaled(x: Symbol, factor: float) -> Symbol:
    """x times `factor`, with no multiplication if that is 1."""
    return x if factor == 1 else x * factor


def swapped(x: Symbol) -> Symbol:
    """Transpose the last two axes. A vector is returned unchanged."""
    return swapaxes(x, -1, -2) if x.ndim > 1 else x


@converts("MatMul")
def _matmul(node: NodeDef, a: Symbol, b: Symbol) -> Symbol:
    return a @ b


@converts("Gemm")
def _gemm(node: NodeDef, a: Symbol, b: Symbol, c: Symbol | None = None) -> Symbol:
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    a = swapped(a) if node.get("transA") else a
    weight = b if node.get("transB") else b.T
    bias, units = [] if c is None or beta == 0 else [scaled(c, beta)], weight.shape[0]
    if alpha == 1 and a.dtype.kind == "f" and isinstance(units, int) and all(x.shape == (units,) for x in bias):
        return FullyConnected(units)(a, weight, *bias)
    return cast(sum(bias, scaled(a @ weight.T, alpha)), a.dtype)


@converts("Det")
def _determinant(node: NodeDef, a: Symbol) -> Symbol:
    return determinant(a)


@converts("Dropout")
def _dropout(node: NodeDef, x: Symbol, ratio: Symbol | None = None, mode: Symbol | None = None) -> tuple[Symbol, ...]:
    """Follows fei's training mode, not the mode that the file was saved in."""
    rate = cast(node.get("ratio", 0.5), x.dtype) if ratio is None else reshape(stop_gradient(ratio), ())
    kept = hash_uniform(lengths(x)) >= rate if tracer().train else broadcast_to(True, lengths(x))
    if rate.value is not None and rate.value < 1:
        y = Dropout(float(rate.value))(x)
    else:
        y = where(kept, x / cast(where(rate < 1, 1 - rate, 1), x.dtype), 0) if tracer().train else x
    return y, cast(kept, BOOL if node.opset >= 10 else x.dtype)
