"""Scaled dot-product attention, and the layer around it."""

from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.symbolic_dim import differ
from fei.graph.tracer import tracer
from fei.graph.types import BOOL, Shape, TensorType, agree, static_shape
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape, transpose
from fei.ops.base.size import length, lengths
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math.logic import where
from fei.ops.math.matmul import Gemm
from fei.ops.nn.activation import softmax
from fei.ops.nn.linear import XAVIER
from fei.ops.tensor.creation import Iota


def swap_heads(x: Symbol) -> Symbol:
    """(batch, time, heads, width) as (batch, heads, time, width), or the other way."""
    return transpose(x, (0, 2, 1, 3))


class AttentionBase(Op):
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
        earlier = Iota()(length(k, 1)) <= reshape(Iota()(length(q, 1)), (-1, 1))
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
    for_weights = Gemm(transpose_b=True)(swap_heads(head), swap_heads(v))
    return weights * (for_weights - (for_weights * weights).sum(-1, keepdims=True))


class FusedAttention(AttentionBase):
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
        return [*AttentionGrad(**vars(self)).apply(*inputs, head, *outputs), None, for_bias]


class AttentionGrad(AttentionBase):
    """Takes the inputs of `FusedAttention`, its head and its outputs. Gives the gradients for q, k and v.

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
        for_q, for_k = for_scores @ swap_heads(k), Gemm(transpose_a=True)(for_scores, swap_heads(q))
        for_v = Gemm(transpose_a=True)(weights, swap_heads(head))
        return swap_heads(for_q) * self.scale, swap_heads(for_k) * self.scale, swap_heads(for_v)


class Attention(Op, kind="attention"):
    heads: int
    causal: bool = False
    operands, promoted = "float", slice(3)

    def expand(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None = None) -> Symbol:
        self.check_shapes(q, k, v)
        (width,) = static_shape(q.shape[2:])
        allowed = True if mask is None else _as_allowed(mask, (q.shape[0], self.heads, q.shape[1], k.shape[1]))
        y = FusedAttention((width // self.heads) ** -0.5, self.causal)(*map(self.by_head, (q, k, v)), allowed, 0)
        return reshape(y, (*lengths(q)[:2], length(v, 2)))

    def check_shapes(self, q: Symbol, k: Symbol, v: Symbol) -> None:
        if not q.ndim == k.ndim == v.ndim == 3:
            raise ShapeNotAgree("queries, keys and values must each be (batch, time, features)")
        if differ(q.shape[0], k.shape[0]) or differ(q.shape[2], k.shape[2]):
            raise ShapeNotAgree("the queries and the keys must have the same batch and features")
        if not agree(k.shape[:2], v.shape[:2]):
            raise ShapeNotAgree("the keys and the values must have the same batch and time")
        for width in static_shape((q.shape[2], v.shape[2])):
            if width % self.heads:
                raise ShapeNotAgree(f"{self.heads} heads must divide its {width} features")

    def by_head(self, x: Symbol) -> Symbol:
        return reshape(x, (*lengths(x)[:2], self.heads, length(x, 2) // self.heads))


def _as_allowed(mask: Symbol, scores: Shape) -> Symbol:
    """A mask as booleans that broadcast to (batch, heads, queries, keys)."""
    if 2 <= mask.ndim <= 4:
        shaped = reshape(mask, [length(mask, 0), *[1] * (4 - mask.ndim), *lengths(mask)[1:]])
        if agree([None if dim == 1 else dim for dim in shaped.shape], scores):
            if mask.dtype != BOOL:
                message = "a mask holds 1 to attend and 0 not to, so it cannot hold {}"
                tracer().check((mask != 0) & (mask != 1), mask, message)
            return cast(shaped, BOOL)
    raise ShapeNotAgree(
        "the mask must be (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys), "
        "with 1 for any length that is shared"
    )


class MultiHeadAttention(Op, kind="multi_head_attention"):
    """The inputs are x, what it attends to, the mask if there is one, and the parameters."""

    heads: int
    causal: bool = False
    has_mask: bool = False

    @property
    def slots(self) -> Sequence[Slot | None]:
        parts = ("query", "key", "value", "output")
        weights = [Slot(f"{part}.weight", Role.WEIGHT, XAVIER) for part in parts]
        return [*[None] * (2 + self.has_mask), *weights, *(Slot(f"{part}.bias", Role.BIAS) for part in parts)]

    def accepts(self, count: int) -> bool:
        return len(self.slots) - count in (0, 4)

    def infer_inputs(self, x: Symbol | None, source: Symbol | None, *others: Symbol | None) -> list[Shape | None]:
        if x is None or source is None:
            return []
        if x.ndim != 3 or source.ndim != 3:
            raise ShapeNotAgree("it must be (batch, time, features)")
        own, other = (x.shape[2], x.shape[2]), (x.shape[2], source.shape[2])
        return [*[None] * (2 + self.has_mask), own, other, other, own, *[x.shape[2:]] * 4]

    def expand(self, x: Symbol, source: Symbol, *others: Symbol) -> Symbol:
        check_parameters(self, [x, source, *others])
        mask, parameters = others[: self.has_mask], others[self.has_mask :]

        def project(x: Symbol, part: int) -> Symbol:
            y = x @ parameters[part].T
            return y + parameters[4 + part] if parameters[4:] else y

        attend = Attention(self.heads, self.causal)
        return project(attend(project(x, 0), project(source, 1), project(source, 2), *mask), 3)


@function
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    heads: int,
    *,
    causal: bool = False,
    mask: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """softmax(q kᵀ / √width) v for each head, on (batch, time, features). It has no parameters.

    With `causal`, query i attends to the keys 0 to i. `mask` is true, or 1, where a query may attend. Its shape is
    (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys), with 1 for any length that is shared.
    A query that may attend to nothing gives zeros.
    """
    return Attention(check_int(heads, "heads", 1), bool(causal))(q, k, v, *([] if mask is None else [mask]), name=name)


@function
def multi_head_attention(
    x: Operand,
    heads: int,
    *,
    source: Operand | None = None,
    causal: bool = False,
    mask: Operand | None = None,
    bias: bool = True,
    name: str | None = None,
) -> Symbol:
    """`attention` from x to `source`, or to itself, between the dense layers `query`, `key`, `value` and `output`."""
    op = MultiHeadAttention(check_int(heads, "heads", 1), bool(causal), mask is not None)
    inputs = [x, x if source is None else source, *([] if mask is None else [mask])]
    return layer(op, inputs, [None] * 4 + [bool(bias)] * 4, name)[0]
