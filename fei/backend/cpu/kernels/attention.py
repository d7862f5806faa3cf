"""Flash attention, forward and backward, and rotary embedding: the dispatch rules for `csrc/attention/`."""

import math
from functools import partial

import numpy as np

from fei.backend.cpu.kernel import Extent, Kernel, Sizes, check_fits, contiguous, float_kernel, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim
from fei.graph.types import INT64
from fei.ops.base.size import dim_of
from fei.ops.nn.attention import AttentionBase, AttentionGrad, FusedAttention
from fei.ops.nn.packed_attention import PackedAttention, PackedAttentionGrad
from fei.ops.nn.rotary import Rotate


@kernel_for(FusedAttention, AttentionGrad, PackedAttention, PackedAttentionGrad)
def _attention(op: AttentionBase, *inputs: Symbol) -> Selection:
    q, _, v, mask, bias = [x.shape for x in inputs[:5]]
    (batch, queries, heads, width), (_, keys, kv_heads, value_width) = q, v
    key_rows, indices = (batch, keys), list[Extent]()
    if is_packed := isinstance(op, PackedAttention | PackedAttentionGrad):
        batch, queries, keys = inputs[-4].shape[0] - 1, dim_of(inputs[-2]), dim_of(inputs[-1])
        key_rows, indices, inputs = (v[0], v[1]), [Extent(batch + 1, INT64)] * 2, inputs[:-2]
    check_fits(heads // kv_heads * kv_heads == heads, f"{kv_heads} heads of keys do not divide {heads} of queries")
    float_bits = _bits(op.scale, -math.inf if op.fill is None else op.fill)
    flags = (op.causal, op.fill is None and bool(mask), op.nan_to_zero, is_packed)
    dropout = (op.dropout > 0, op.salt, *_bits(op.dropout, 1 / (1 - op.dropout)))
    sizes = (batch, heads, kv_heads, queries, keys, width, value_width)
    params = (*sizes, *float_bits, *flags, *_score_mod(mask), *_score_mod(bias), *dropout)
    qkv = (q, (*key_rows, kv_heads, width), (*key_rows, kv_heads, value_width))
    results = ((*q[:3], value_width), (batch, heads, queries), (batch, heads, queries))
    scores = (batch, heads, queries, keys)
    extents = floats(*qkv, _extent(mask, scores), _extent(bias, scores))
    last = (*[Extent(2, np.dtype("uint32"))] * bool(op.dropout), *indices)
    if isinstance(op, FusedAttention | PackedAttention):
        return Selection(partial(Kernel, "attention_forward", params, results, inputs=extents + last), inputs)
    extents += floats(results[0], *results)
    return Selection(partial(Kernel, "attention_backward", params, qkv, inputs=extents + last), inputs)


@kernel_for(Rotate)
def _rotate(op: Rotate, x: Symbol, cosines: Symbol, sines: Symbol) -> Selection:
    (batch, time, heads, width), (tables, _, pairs) = x.shape, cosines.shape
    params = (batch * time, tables * time, heads, width, pairs, op.interleaved, op.inverse)
    shapes = [x.shape, (tables, time, pairs), (tables, time, pairs)]
    return Selection(partial(float_kernel, "rotate", params, shapes, x.shape), (x, cosines, sines))


def _bits(*values: float) -> list[int]:
    """Floats as integer parameters."""
    return [int(bits) for bits in np.array(values, np.float32).view(np.int32)]


def _score_mod(shape: Sizes) -> list[Dim]:
    """The fields of the C struct `ScoreMod` for a mask or a bias: whether it is present, and its strides."""
    return [bool(shape), *contiguous((1,) * (4 - len(shape)) + shape)]


def _extent(shape: Sizes, scores: Sizes) -> Sizes:
    """The number of elements that the kernel's strides cover in a mask or a bias."""
    strides = _score_mod(shape)[1:]
    return (1 + sum((size - 1) * stride for size, stride in zip(scores, strides, strict=True)) if shape else 0,)
