"""Matches attention that is decomposed into two matmuls around a softmax."""

import functools

from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import is_known
from fei.graph.types import FLOAT32
from fei.ops.base.reshape import BroadcastTo, Reshape, Transpose, reshape, transpose
from fei.ops.base.size import lengths
from fei.ops.math.arithmetic import Add
from fei.ops.math.logic import Equal, LogicalNot, Where
from fei.ops.math.matmul import Gemm
from fei.ops.nn.activation import Softmax
from fei.ops.nn.attention import FusedAttention, swap_heads
from fei.ops.tensor.slicing import Concatenate, Slice, SplitAxis
from fei.passes.patterns.matching import commuted_inputs, inputs_of, scalar_value, without_scale

_MAX_DEPTH = 10  # of the operators between a projection and attention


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
        if y.ndim == 3:
            one_head = [reshape(x, [*lengths(x)[:2], 1, lengths(x)[2]]) for x in stacks]
            return reshape(attend(*one_head, *mask_and_bias), lengths(y))
        q, k, v = stacks
        shared = _before_repeat(k), _before_repeat(v)
        k, v = shared if shared[0].shape[1] == shared[1].shape[1] else (k, v)
        return swap_heads(attend(*map(_by_token, (q, k, v)), *mask_and_bias))
    return None


def _before_repeat(y: Symbol) -> Symbol:
    """The keys or values of which y repeats each head several times in a row, or else y."""
    for repeated in inputs_of(y, Reshape)[:1]:
        for x in inputs_of(repeated, BroadcastTo)[:1]:
            unrepeated = (*repeated.shape[:2], 1, *repeated.shape[3:])
            if x.shape == unrepeated == (y.shape[0], *unrepeated[1:3], *y.shape[2:]):
                return reshape(x, lengths(x)[:2] + lengths(x)[3:])
    return y


def _by_token(y: Symbol) -> Symbol:
    """`swap_heads(y)`, moved up through operators such as a rotary embedding's, to where it cancels an earlier swap.

    Every tensor then has a row for each token, which unpadding needs.
    """

    @functools.cache
    def moved(x: Symbol, depth: int) -> Symbol | None:
        op = x.node.op
        if x.ndim != 4 or not depth:
            return None
        if isinstance(op, Transpose):
            return swap_heads(x) if op.order(4) == (0, 2, 1, 3) else None
        if not (op.is_elementwise or (isinstance(op, Slice | SplitAxis | Concatenate) and op.axis % 4 == 3)):
            return None
        found = [moved(part, depth - 1) for part in x.node.inputs]
        if all(new is None for new in found):
            return None
        inputs = [_swap_operand(old) if new is None else new for old, new in zip(x.node.inputs, found, strict=True)]
        return op.apply(*inputs)[[part is x for part in x.node.outputs].index(True)]

    return swap_heads(y) if (new := moved(y, _MAX_DEPTH)) is None else new


def _swap_operand(x: Symbol) -> Symbol:
    return x if x.ndim < 2 else swap_heads(reshape(x, [1] * (4 - x.ndim) + lengths(x)))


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
    sizes = [1] * (y.ndim - x.ndim) + lengths(x)
    return reshape(x, sizes if y.ndim == 4 else [sizes[0], 1, *sizes[1:]])


def _swapped(x: Symbol) -> Symbol:
    """x with its last two axes swapped, before any reshape of the others, where it may cancel an earlier swap."""
    source = parts[0] if (parts := inputs_of(x, Reshape)) and parts[0].shape[-2:] == x.shape[-2:] else x
    *stack, rows, columns = lengths(x)
    return reshape(transpose(source, [*range(source.ndim - 2), -1, -2]), [*stack, columns, rows])
