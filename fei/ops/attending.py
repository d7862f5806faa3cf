"""The core of attention, and the way back through it.

Each stays one operator in a step, so that a backend can run it as one kernel that never holds all the scores.
Queries, keys, values and the result are (batch, time, heads, width). Scores are (batch, heads, queries, keys).
"""

from collections.abc import Sequence

import numpy as np

from fei.graph.core import Symbol
from fei.graph.op import Op
from fei.graph.types import TensorType
from fei.ops.base.reshape import reshape, transpose
from fei.ops.base.size import length
from fei.ops.math.logic import where
from fei.ops.math.matmul import Product
from fei.ops.nn.activation import softmax
from fei.ops.tensor.creation import Positions


def swap_heads(x: Symbol) -> Symbol:
    """(batch, time, heads, width) as (batch, heads, time, width), or the other way."""
    return transpose(x, (0, 2, 1, 3))


class Attending(Op):
    """The weights are softmax(where(mask, scale q kᵀ, fill) + bias). A scalar mask or bias stands for none.

    Without a `fill`, what is masked has no weight, even if that leaves a query with nothing.
    """

    scale: float
    causal: bool = False  # query i is masked from the keys after i. This goes without a fill.
    fill: float | None = None
    nan_to_zero: bool = False  # for the weights

    def is_primitive(self, *inputs: Symbol) -> bool:
        return False  # summaries and drawings see the products, and only a step's tracer keeps it whole

    def allowed(self, q: Symbol, k: Symbol, mask: Symbol) -> Symbol | None:
        if not self.causal:
            return mask if mask.ndim else None
        earlier = Positions()(length(k, 1)) <= reshape(Positions()(length(q, 1)), (-1, 1))
        return mask & earlier if mask.ndim else earlier

    def scores(self, q: Symbol, k: Symbol, mask: Symbol, bias: Symbol) -> Symbol:
        scores = swap_heads(q) @ transpose(k, (0, 2, 3, 1)) * self.scale
        if (allowed := self.allowed(q, k, mask)) is not None:
            # Not minus infinity, which would give NaN where a query may attend to nothing.
            scores = where(allowed, scores, np.finfo(q.dtype).min if self.fill is None else self.fill)
        return scores + bias if bias.ndim else scores

    def weights(self, q: Symbol, k: Symbol, mask: Symbol, bias: Symbol) -> Symbol:
        weights, allowed = softmax(self.scores(q, k, mask, bias)), self.allowed(q, k, mask)
        if self.fill is None and mask.ndim and allowed is not None:
            weights = where(allowed, weights, 0)
        return where(weights == weights, weights, 0) if self.nan_to_zero else weights


def _for_scores(weights: Symbol, v: Symbol, head: Symbol) -> Symbol:
    for_weights = Product(transpose_b=True)(swap_heads(head), swap_heads(v))
    return weights * (for_weights - (for_weights * weights).sum(-1, keepdims=True))


class Attend(Attending):
    """Gives the result, then each query's highest score and highest weight, which have no gradients.

    Those two are its log-sum-exp in parts. As one number it would round to the score where a bias is huge.
    """

    output_count = 3

    def infer(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, bias: Symbol) -> tuple[TensorType, ...]:
        highest = TensorType((q.shape[0], q.shape[2], q.shape[1]), q.dtype)
        return TensorType((*q.shape[:3], v.shape[3]), q.dtype), highest, highest

    def expand(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, bias: Symbol) -> tuple[Symbol, ...]:
        weights = self.weights(q, k, mask, bias)
        return swap_heads(weights @ swap_heads(v)), self.scores(q, k, mask, bias).max(-1), weights.max(-1)

    def gradient(
        self, heads: Sequence[Symbol | None], outputs: Sequence[Symbol], *inputs: Symbol
    ) -> list[Symbol | None]:
        (q, k, v, mask, bias), head = inputs, heads[0]
        if head is None:
            return []
        # Few biases are trained. For the others this is never used, and so never computed.
        for_bias = _for_scores(self.weights(q, k, mask, bias), v, head) if bias.ndim else None
        return [*AttendBack(**vars(self)).apply(*inputs, head, *outputs), None, for_bias]


class AttendBack(Attending):
    """Takes the inputs of `Attend`, its head and its outputs. Gives the gradients for q, k and v.

    Those outputs only save a kernel work. The expansion does without them, so its own gradient is complete.
    """

    output_count = 3

    def infer(self, *inputs: Symbol) -> tuple[TensorType, ...]:
        return tuple(TensorType(x.shape, x.dtype) for x in inputs[:3])

    def expand(
        self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, bias: Symbol, head: Symbol, *outputs: Symbol
    ) -> tuple[Symbol, ...]:
        weights = self.weights(q, k, mask, bias)
        for_scores = _for_scores(weights, v, head)
        if (allowed := self.allowed(q, k, mask)) is not None:
            for_scores = where(allowed, for_scores, 0)
        for_q, for_k = for_scores @ swap_heads(k), Product(transpose_a=True)(for_scores, swap_heads(q))
        for_v = Product(transpose_a=True)(weights, swap_heads(head))
        return swap_heads(for_q) * self.scale, swap_heads(for_k) * self.scale, swap_heads(for_v)
