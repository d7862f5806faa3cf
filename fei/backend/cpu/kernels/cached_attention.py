"""Attention over a key-value cache: the dispatch rule for `csrc/attention/cached.c`."""

from functools import partial

from fei.backend.cpu.kernel import Extent, Kernel, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.graph.types import INT64
from fei.ops.nn.cached_attention import CachedAttention


@kernel_for(CachedAttention)
def _cached_attention(op: CachedAttention, *inputs: Symbol) -> Selection:
    (batch, tokens, _), (_, kv_heads, capacity, width) = inputs[0].shape, inputs[3].shape
    value_width = inputs[4].shape[3]
    params = (batch, op.heads, kv_heads, tokens, capacity, width, value_width)
    cache = [(batch, kv_heads, rows, size) for rows in (tokens, capacity) for size in (width, value_width)]
    extents = (*floats((batch, tokens, op.heads, width), *cache), Extent(1, INT64))
    result = (batch, tokens, op.heads * value_width)
    return Selection(partial(Kernel, "cached_attention", params, (result,), inputs=extents), inputs)
