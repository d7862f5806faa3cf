"""Attention on samples of different lengths, whose tokens are packed one after another. Only a kernel computes it."""

from collections.abc import Sequence

from fei.graph.core import Symbol
from fei.graph.types import TensorType
from fei.ops.base.size import dim_of
from fei.ops.nn.attention import AttentionBase


class PackedAttention(AttentionBase):
    """`FusedAttention` on the first tokens of each sample. The leading axes of q, k and v together hold those tokens.

    Four inputs follow: where each sample's queries start and the last one's end, the same for the keys, and the padded
    numbers of queries and keys. The mask, the bias and dropout are indexed as in the padded batch.
    """

    output_count = 3

    def infer(self, q: Symbol, k: Symbol, v: Symbol, *rest: Symbol) -> tuple[TensorType, ...]:
        starts, _, queries, _ = rest[-4:]
        row_max = TensorType((starts.shape[0] - 1, q.shape[2], dim_of(queries)), q.dtype)
        return TensorType((*q.shape[:3], v.shape[3]), q.dtype), row_max, row_max

    def gradient(self, cotangents: Sequence[Symbol], outputs: Sequence[Symbol], *inputs: Symbol) -> tuple[Symbol, ...]:
        return PackedAttentionGrad(**vars(self)).apply(*inputs[:5], cotangents[0], *outputs, *inputs[5:])


class PackedAttentionGrad(AttentionBase):
    """The backward pass of `PackedAttention`, with the inputs of `AttentionGrad` and the same four after them."""

    output_count = 3

    def infer(self, *inputs: Symbol) -> tuple[TensorType, ...]:
        return tuple(TensorType(x.shape, x.dtype) for x in inputs[:3])
