"""Scaled dot-product attention: the fused forward and backward passes, and the multi-head attention layer."""

from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, require
from fei.graph.symbolic_dim import differ
from fei.graph.tracer import tracer
from fei.graph.types import BOOL, Shape, TensorType, agree, static_shape
from fei.graph.validation import check_int, check_number
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape, transpose
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math.logic import where
from fei.ops.math.matmul import Gemm
from fei.ops.nn.activation import softmax
from fei.ops.nn.linear import XAVIER
from fei.ops.nn.random import HashUniform, layer_salt
from fei.ops.tensor.creation import Iota


def swap_heads(x: Symbol) -> Symbol:
    """Convert between (batch, time, heads, width) and (batch, heads, time, width)."""
    return transpose(x, (0, 2, 1, 3))


def _regroup(x: Symbol, heads: DimSize, time: DimSize) -> Symbol:
    return reshape(x, (length(x, 0), heads, time, length(x, 3)))


def _grouped(x: Symbol, shared: Symbol) -> Symbol:
    """(batch, heads, queries, n), with the queries that share a head of keys or values one after another."""
    if not differ(x.shape[1], shared.shape[2]):
        return x
    return _regroup(x, length(shared, 2), length(x, 1) // length(shared, 2) * length(x, 2))


def _product(x: Symbol, shared: Symbol, transposed: bool = False) -> Symbol:
    """x (batch, heads, queries, n) times each head's keys or values, or their transpose, which are not repeated."""
    y = _grouped(x, shared) @ (transpose(shared, (0, 2, 3, 1)) if transposed else swap_heads(shared))
    return _regroup(y, length(x, 1), length(x, 2))


class AttentionBase(Op):
    """Base class for the fused attention primitives. q, k and v are (batch, time, heads, width).

    k and v may have fewer heads, each of which serves a run of q's.
    The weights are softmax(where(mask, scale q kᵀ, fill) + bias). A scalar mask or bias means that there is none.
    Without a `fill`, masked keys get zero weight, even if all of a query's keys are masked.
    """

    scale: float
    causal: bool = False  # query i cannot attend to the keys after i. Not combined with `fill`.
    fill: float | None = None
    nan_to_zero: bool = False  # replace NaN weights by 0
    dropout: float = 0  # of the weights. The RNG key is then the last input.
    salt: int = 0

    def is_primitive(self, *inputs: Symbol) -> bool:
        return False  # summaries and drawings see the matmuls; only a step's tracer keeps it fused

    def allowed(self, q: Symbol, k: Symbol, mask: Symbol) -> Symbol | None:
        if not self.causal:
            return mask if mask.ndim else None
        causal_mask = Iota()(length(k, 1)) <= reshape(Iota()(length(q, 1)), (-1, 1))
        return mask & causal_mask if mask.ndim else causal_mask

    def scores(self, q: Symbol, k: Symbol, mask: Symbol, bias: Symbol) -> Symbol:
        scores = _product(swap_heads(q), k, transposed=True) * self.scale
        if (allowed := self.allowed(q, k, mask)) is not None:
            # Not -inf, which would give NaN for a fully masked query.
            scores = where(allowed, scores, np.finfo(q.dtype).min if self.fill is None else self.fill)
        return scores + bias if bias.ndim else scores

    def weights(self, q: Symbol, k: Symbol, mask: Symbol, bias: Symbol) -> Symbol:
        weights, allowed = softmax(self.scores(q, k, mask, bias)), self.allowed(q, k, mask)
        if self.fill is None and mask.ndim and allowed is not None:
            weights = where(allowed, weights, 0)
        return where(weights == weights, weights, 0) if self.nan_to_zero else weights

    def dropped(self, x: Symbol, *key: Symbol) -> Symbol:
        """Dropout on the weights or on their cotangent, with the random numbers that the kernels draw."""
        if not self.dropout:
            return x
        return where(HashUniform(self.salt)(*key, *lengths(x)) >= self.dropout, x * (1 / (1 - self.dropout)), 0)

    def scores_vjp(self, weights: Symbol, v: Symbol, cotangent: Symbol, *key: Symbol) -> Symbol:
        """The cotangent of the scores, from that of the output: the VJP of dropout(softmax(scores)) @ v."""
        dweights = self.dropped(_product(swap_heads(cotangent), v, transposed=True), *key)
        return weights * (dweights - (dweights * weights).sum(-1, keepdims=True))


class FusedAttention(AttentionBase):
    """The forward pass of attention. Returns the output, and each query's maximum score and maximum weight.

    The maxima have no gradients. They are the log-sum-exp of the scores in two parts, saved for the backward pass:
    as one number it would round to the maximum score where a bias is huge.
    """

    output_count = 3

    def infer(
        self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, bias: Symbol, *key: Symbol
    ) -> tuple[TensorType, ...]:
        row_max = TensorType((q.shape[0], q.shape[2], q.shape[1]), q.dtype)
        return TensorType((*q.shape[:3], v.shape[3]), q.dtype), row_max, row_max

    def expand(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, bias: Symbol, *key: Symbol) -> tuple[Symbol, ...]:
        weights = self.weights(q, k, mask, bias)
        y = swap_heads(_product(self.dropped(weights, *key), v))
        return y, self.scores(q, k, mask, bias).max(-1), weights.max(-1)

    def gradient(
        self, cotangents: Sequence[Symbol | None], outputs: Sequence[Symbol], *inputs: Symbol
    ) -> list[Symbol | None]:
        (q, k, v, mask, bias, *key), cotangent = inputs, cotangents[0]
        if cotangent is None:
            return []
        # Dead code unless the bias is trained, which is rare.
        dbias = self.scores_vjp(self.weights(q, k, mask, bias), v, cotangent, *key) if bias.ndim else None
        return [*AttentionGrad(**vars(self)).apply(*inputs[:5], cotangent, *outputs, *key), None, dbias]


class AttentionGrad(AttentionBase):
    """The backward pass (VJP) of `FusedAttention`. Returns dq, dk and dv.

    The inputs are the five of `FusedAttention`, the cotangent of its output, its three outputs, and any RNG key. Those
    outputs only save work in a kernel. The decomposition does not use them, so higher derivatives are complete.
    """

    output_count = 3

    def infer(self, *inputs: Symbol) -> tuple[TensorType, ...]:
        return tuple(TensorType(x.shape, x.dtype) for x in inputs[:3])

    def expand(
        self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol, bias: Symbol, cotangent: Symbol, *others: Symbol
    ) -> tuple[Symbol, ...]:
        weights, key = self.weights(q, k, mask, bias), others[3:]
        dscores = self.scores_vjp(weights, v, cotangent, *key)
        if (allowed := self.allowed(q, k, mask)) is not None:
            dscores = where(allowed, dscores, 0)
        dq, dk = _product(dscores, k), Gemm(transpose_a=True)(_grouped(dscores, k), _grouped(swap_heads(q), k))
        dv = Gemm(transpose_a=True)(_grouped(self.dropped(weights, *key), v), _grouped(swap_heads(cotangent), v))
        return swap_heads(dq) * self.scale, swap_heads(dk) * self.scale, swap_heads(dv)


class Attention(Op, kind="attention"):
    heads: int
    causal: bool = False
    dropout: float = 0
    pretrained: bool = False  # as for `Dropout`
    kv_heads: int | None = None
    operands, promoted = "float", slice(3)

    def expand(self, q: Symbol, k: Symbol, v: Symbol, mask: Symbol | None = None) -> Symbol:
        self.check_shapes(q, k, v)
        (width,) = static_shape(q.shape[2:])
        allowed = True if mask is None else _broadcastable_mask(mask, (q.shape[0], self.heads, q.shape[1], k.shape[1]))
        rate, salt = (self.dropout, layer_salt()) if self.dropout and tracer().trains_layer else (0, 0)
        fused = FusedAttention((width // self.heads) ** -0.5, self.causal, dropout=rate, salt=salt)
        q_heads, k_heads, v_heads = split_heads(q, self.heads), *(split_heads(x, self.shared_heads) for x in (k, v))
        y = fused(q_heads, k_heads, v_heads, allowed, 0, *([tracer().key] if rate else []))
        return reshape(y, (*lengths(q)[:2], self.heads * length(v_heads, 3)))

    @property
    def shared_heads(self) -> int:
        return self.kv_heads or self.heads

    def check_shapes(self, q: Symbol, k: Symbol, v: Symbol) -> None:
        if not q.ndim == k.ndim == v.ndim == 3:
            raise ShapeError("queries, keys and values must each be (batch, time, features)")
        if differ(q.shape[0], k.shape[0]) or differ(q.shape[2] * self.shared_heads, k.shape[2] * self.heads):
            each = " for each head" if self.kv_heads else ""
            raise ShapeError(f"the queries and the keys must have the same batch and features{each}")
        if not agree(k.shape[:2], v.shape[:2]):
            raise ShapeError("the keys and the values must have the same batch and time")
        for width, heads in zip(static_shape((q.shape[2], v.shape[2])), (self.heads, self.shared_heads), strict=True):
            if width % heads:
                raise ShapeError(f"{heads} heads must divide its {width} features")


def split_heads(x: Symbol, heads: int) -> Symbol:
    """Reshape (batch, time, features) to (batch, time, heads, width)."""
    return reshape(x, (*lengths(x)[:2], heads, length(x, 2) // heads))


def _broadcastable_mask(mask: Symbol, scores: Shape) -> Symbol:
    """A mask as booleans that broadcast to (batch, heads, queries, keys)."""
    if 2 <= mask.ndim <= 4:
        shaped = reshape(mask, [length(mask, 0), *[1] * (4 - mask.ndim), *lengths(mask)[1:]])
        if agree([None if dim == 1 else dim for dim in shaped.shape], scores):
            if mask.dtype != BOOL:
                message = "a mask holds 1 to attend and 0 not to, so it cannot hold {}"
                tracer().check((mask != 0) & (mask != 1), mask, message)
            return cast(shaped, BOOL)
    raise ShapeError(
        "the mask must be (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys), "
        "with 1 for any length that is shared"
    )


class MultiHeadAttention(Op, kind="multi_head_attention"):
    """The multi-head attention layer. The inputs are x, the source, the optional mask, and the parameters."""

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
            raise ShapeError("it must be (batch, time, features)")
        square, from_source = (x.shape[2], x.shape[2]), (x.shape[2], source.shape[2])
        return [*[None] * (2 + self.has_mask), square, from_source, from_source, square, *[x.shape[2:]] * 4]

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
    kv_heads: int | None = None,
    causal: bool = False,
    mask: Operand | None = None,
    dropout: float = 0,
    name: str | None = None,
) -> Symbol:
    """Scaled dot-product attention: softmax(q kᵀ / √width) v for each head. It has no parameters.

    Args:
        q: The queries, (batch, queries, features).
        k: The keys, (batch, keys, features).
        v: The values, (batch, keys, value features).
        heads: The number of heads. It must divide both feature counts, and `width` is features / heads.
        kv_heads: For grouped-query attention, the smaller number of heads in k and v. Each serves heads / kv_heads
            consecutive heads of q. k then has kv_heads * width features, and the result heads / kv_heads times v's.
        causal: Whether query i attends only to the keys 0 to i.
        mask: True, or 1, where a query may attend. Its shape is (batch, keys), (batch, queries, keys) or (batch, heads,
            queries, keys), with 1 for any dimension that is broadcast.
        dropout: The share of the attention weights that training sets to zero.

    Returns:
        (batch, queries, value features). A query whose keys are all masked gives zeros.

    Example:
        >>> q, memory = sym.variable("q", shape=(2, 5, 16)), sym.variable("memory", shape=(2, 7, 16))
        >>> sym.attention(q, memory, memory, heads=4).shape
        (2, 5, 16)
    """
    heads = check_int(heads, "heads", 1)
    shared = heads if kv_heads is None else check_int(kv_heads, "kv_heads", 1)
    require(heads % shared == 0, f"kv_heads must divide heads, but they are {shared} and {heads}.")
    require(check_number(dropout, "dropout", 0, 1) < 1, "dropout must be below 1, or nothing would be left.")
    op = Attention(heads, bool(causal), dropout, kv_heads=None if shared == heads else shared)
    return op(q, k, v, *([] if mask is None else [mask]), name=name)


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
    """Multi-head self- or cross-attention: `attention` with query, key, value and output projections.

    Args:
        x: (batch, queries, features).
        heads: The number of heads. It must divide `features`.
        source: What x attends to, (batch, keys, source features). The default is x.
        causal: Whether query i attends only to the keys 0 to i.
        mask: True where a query may attend, as in `attention`.
        bias: Whether the four projections have biases.

    Parameters created:
        <name>.query.weight, <name>.output.weight: (features, features), with Xavier initialization.
        <name>.key.weight, <name>.value.weight: (features, source features), likewise.
        <name>.query.bias, and the same for key, value and output: (features,), initially 0.

    Returns:
        (batch, queries, features).

    Example:
        >>> sym.multi_head_attention(sym.variable("x", shape=(2, 5, 16)), 4, causal=True).shape
        (2, 5, 16)
    """
    op = MultiHeadAttention(check_int(heads, "heads", 1), bool(causal), mask is not None)
    inputs = [x, x if source is None else source, *([] if mask is None else [mask])]
    return layer(op, inputs, [None] * 4 + [bool(bias)] * 4, name)[0]
