"""Flash attention, forward and backward: the dispatch rule for `csrc/attention/`."""

import math
from functools import partial

import numpy as np

from fei.backend.cpu.kernel import Kernel, Sizes, contiguous, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim
from fei.ops.nn.attention import AttentionGrad, FusedAttention


@kernel_for(FusedAttention, AttentionGrad)
def _attention(op: FusedAttention | AttentionGrad, *inputs: Symbol) -> Selection | None:
    if inputs[0].shape[2] != inputs[1].shape[2]:
        return None
    q, _, v, mask, bias = [x.shape for x in inputs[:5]]
    (batch, queries, heads, width), (_, keys, _, value_width) = q, v
    float_bits = np.array([op.scale, -math.inf if op.fill is None else op.fill], np.float32).view(np.int32).tolist()
    flags = (op.causal, op.fill is None and bool(mask), op.nan_to_zero)
    sizes = (batch, heads, queries, keys, width, value_width)
    params = (*sizes, *float_bits, *flags, *_score_mod(mask), *_score_mod(bias))
    qkv = (q, (batch, keys, heads, width), (batch, keys, heads, value_width))
    results = ((batch, queries, heads, value_width), (batch, heads, queries), (batch, heads, queries))
    scores = (batch, heads, queries, keys)
    extents = floats(*qkv, _extent(mask, scores), _extent(bias, scores))
    if isinstance(op, FusedAttention):
        return Selection(partial(Kernel, "attention_forward", params, results, inputs=extents), inputs)
    extents += floats(results[0], *results)
    return Selection(partial(Kernel, "attention_backward", params, qkv, inputs=extents), inputs)


def _score_mod(shape: Sizes) -> list[Dim]:
    """The fields of the C struct `ScoreMod` for a mask or a bias: whether it is present, and its strides."""
    return [bool(shape), *contiguous((1,) * (4 - len(shape)) + shape)]


def _extent(shape: Sizes, scores: Sizes) -> Sizes:
    """The number of elements that the kernel's strides cover in a mask or a bias."""
    strides = _score_mod(shape)[1:]
    return (1 + sum((size - 1) * stride for size, stride in zip(scores, strides, strict=True)) if shape else 0,)
