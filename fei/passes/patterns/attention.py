"""Matches attention that is decomposed into two matmuls around a softmax."""

from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import is_known
from fei.graph.types import FLOAT32
from fei.ops.base.reshape import BroadcastTo, Reshape, reshape, transpose
from fei.ops.base.size import lengths
from fei.ops.math.arithmetic import Add
from fei.ops.math.logic import Equal, LogicalNot, Where
from fei.ops.math.matmul import Gemm
from fei.ops.nn.activation import Softmax
from fei.ops.nn.attention import FusedAttention, swap_heads
from fei.passes.patterns.matching import commuted_inputs, inputs_of, scalar_value, without_scale


def as_attention(y: Symbol) -> Symbol | None:
    """softmax(where(mask, scale q kᵀ, fill) + bias) v, on three or four axes, perhaps with NaN weights zeroed."""
    op = y.node.op
    if not isinstance(op, Gemm) or op.transpose_a or y.ndim not in (3, 4) or y.dtype != FLOAT32:
        return None
    guarded, v = y.node.inputs
    weights = _without_nan_guard(guarded)
    if not isinstance(softmax := weights.node.op, Softmax) or softmax.axis not in (-1, weights.ndim - 1):
        return None
    (scores,) = weights.node.inputs
    for masked, bias in [(scores, None), *commuted_inputs(scores, Add)]:
        scaled, mask, fill = _without_mask(masked)
        scale, product = without_scale(scaled)
        if not isinstance(inner := product.node.op, Gemm) or inner.transpose_a or product.shape != guarded.shape:
            continue
        (q_scale, q), (k_scale, k) = map(without_scale, product.node.inputs)
        if not all(
            x.shape[:-2] == y.shape[:-2] and all(map(is_known, x.shape)) and 0 not in x.shape for x in (q, k, v)
        ):
            continue
        stacks = (q, k if inner.transpose_b else _swapped(k), _swapped(v) if op.transpose_b else v)
        attend = FusedAttention(scale * q_scale * k_scale, fill=fill, nan_to_zero=weights is not guarded)
        mask_and_bias = (lift(True) if mask is None else _as_4d(mask, y), lift(0) if bias is None else _as_4d(bias, y))
        return reshape(swap_heads(attend(*(swap_heads(_with_heads(x)) for x in stacks), *mask_and_bias)), lengths(y))
    return None


def _without_nan_guard(y: Symbol) -> Symbol:
    """The x of where(isnan(x), 0, x), or else y."""
    if (parts := inputs_of(y, Where)) and scalar_value(parts[1]) == 0:
        sides = [side for negated in inputs_of(parts[0], LogicalNot) for side in inputs_of(negated, Equal)]
        if sides and all(side is parts[2] for side in sides):
            return parts[2]
    return y


def _without_mask(y: Symbol) -> tuple[Symbol, Symbol | None, float | None]:
    """The scores, mask and fill of where(mask, scores, fill), or else y alone."""
    if parts := inputs_of(y, Where):
        condition, yes, no = parts
        if (fill := scalar_value(_before_broadcast(no))) is not None:
            return yes, condition, fill
        if (fill := scalar_value(_before_broadcast(yes))) is not None:
            return no, ~condition, fill
    return y, None, None


def _before_broadcast(x: Symbol) -> Symbol:
    return x.node.inputs[0] if inputs_of(x, BroadcastTo) else x


def _as_4d(x: Symbol, y: Symbol) -> Symbol:
    """A mask or a bias with four axes, for the attention that gives y."""
    x = _before_broadcast(x)
    return _with_heads(reshape(x, [1] * (y.ndim - x.ndim) + lengths(x)))


def _with_heads(x: Symbol) -> Symbol:
    return x if x.ndim == 4 else reshape(x, [lengths(x)[0], 1, *lengths(x)[1:]])


def _swapped(x: Symbol) -> Symbol:
    """x with its last two axes swapped, before any reshape of the others, where it may cancel an earlier swap."""
    source = parts[0] if (parts := inputs_of(x, Reshape)) and parts[0].shape[-2:] == x.shape[-2:] else x
    *stack, rows, columns = lengths(x)
    return reshape(transpose(source, [*range(source.ndim - 2), -1, -2]), [*stack, columns, rows])
