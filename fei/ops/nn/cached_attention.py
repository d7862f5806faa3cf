"""Causal attention for generation: new tokens attend to the stored keys and values of earlier ones, and to their own.

q, k and v are (batch, tokens, features), as in `attention`. Stored keys and values are (batch, kv_heads, past, width).
"""

import numpy as np

from fei.graph.core import Op, Symbol
from fei.graph.types import BOOL, TensorType, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape, transpose
from fei.ops.base.size import length, lengths
from fei.ops.math.logic import where
from fei.ops.nn.activation import softmax
from fei.ops.nn.attention import swap_heads
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.slicing import concatenate, slice_axis


class AttentionWithPast(Op):
    """Returns the output, and the past's keys and values with the new ones appended. A mask is (batch, past + new)."""

    heads: int
    output_count = 3

    def expand(
        self, q: Symbol, k: Symbol, v: Symbol, past_k: Symbol, past_v: Symbol, mask: Symbol | None = None
    ) -> tuple[Symbol, ...]:
        batch, tokens, _ = lengths(q)
        kv_heads, width, value_width = static_shape((past_k.shape[1], past_k.shape[3], past_v.shape[3]))
        group = self.heads // kv_heads

        def split(x: Symbol, heads: int, width: int) -> Symbol:
            return swap_heads(reshape(x, (batch, tokens, heads, width)))

        keys = concatenate([past_k, split(k, kv_heads, width)], 2)
        values = concatenate([past_v, split(v, kv_heads, value_width)], 2)
        total = length(keys, 2)
        allowed = Iota()(total) <= reshape(Iota()(tokens) + (total - tokens), (tokens, 1))
        if mask is not None:
            allowed &= reshape(cast(mask, BOOL), (batch, 1, 1, total))
        # The queries of the heads that share keys are stacked, so that the keys are not repeated.
        queries = reshape(split(q, self.heads, width), (batch, kv_heads, group * tokens, width)) * width**-0.5
        scores = reshape(queries @ transpose(keys, (0, 1, 3, 2)), (batch, self.heads, tokens, total))
        weights = softmax(where(allowed, scores, np.finfo(q.dtype).min))
        y = reshape(weights, (batch, kv_heads, group * tokens, total)) @ values
        y = swap_heads(reshape(y, (batch, self.heads, tokens, value_width)))
        return reshape(y, (batch, tokens, self.heads * value_width)), keys, values


class CachedAttention(Op):
    """Attention over a preallocated cache, whose first `used` positions hold the past. The rest is never read."""

    heads: int

    def infer(self, q: Symbol, k: Symbol, v: Symbol, keys: Symbol, values: Symbol, used: Symbol) -> TensorType:
        return TensorType((*q.shape[:2], self.heads * values.shape[3]), q.dtype)

    def is_primitive(self, *inputs: Symbol) -> bool:
        return True  # the backend chooses between the kernel and the decomposition

    def expand(self, q: Symbol, k: Symbol, v: Symbol, keys: Symbol, values: Symbol, used: Symbol) -> Symbol:
        return AttentionWithPast(self.heads)(q, k, v, slice_axis(keys, 2, 0, used), slice_axis(values, 2, 0, used))
