"""ONNX Runtime's attention operators and rotary embedding, as in optimized transformers and language models."""

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.attention import rotated
from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import differ, exceeds
from fei.graph.tracer import tracer
from fei.graph.types import INT64, agree, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.math.arithmetic import minimum
from fei.ops.math.logic import where
from fei.ops.nn.attention import FusedAttention, split_heads, swap_heads
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import checked_ids, gather_rows, take
from fei.ops.tensor.slicing import concatenate, split_axis

_GROUPED_SETTINGS = ("softcap", "qk_output", "kv_cache_bit_width", "sliding_window_cache")  # 0 turns each off


def _attend(node: NodeDef, qkv: list[Symbol], allowed: Symbol | None, bias: Symbol | None, causal: bool) -> Symbol:
    """Attention on (batch, time, heads, width), whose result has the heads merged."""
    q, k, v = (x.shape for x in qkv)
    (heads, width), (shared,) = static_shape(q[2:]), static_shape(k[2:3])
    if heads % shared or not (agree(k[:3], v[:3]) and agree(k[::3], q[::3])):
        raise ShapeError("its queries, keys and values do not fit together")
    scores = (q[0], heads, q[1], k[1])
    for x in (allowed, bias):
        if x is not None and not agree([None if dim == 1 else dim for dim in x.shape], scores[-x.ndim :]):
            raise ShapeError(f"its mask and its bias must broadcast to the scores, {scores}")
    attend = FusedAttention(float(node.get("scale") or width**-0.5), causal)
    y = attend(*qkv, True if allowed is None else allowed, 0 if bias is None else bias)
    return reshape(y, (*lengths(y)[:2], length(y, 2) * length(y, 3)))


def _attend_padded(node: NodeDef, qkv: list[Symbol], mask: Symbol | None, bias: Symbol | None, past: DimSize) -> Symbol:
    """`_attend` with a padding mask, which lowers scores by a finite amount. `past` keys precede the first query."""
    q, keys = qkv[0], Iota()(length(qkv[1], 1))
    if mask is not None:
        if mask.ndim > 3 or (mask.ndim == 1 and mask.shape[0] in (2 * q.shape[0], 3 * q.shape[0] + 2)):
            raise Unconverted("this kind of mask")
        allowed = keys < reshape(mask, (-1, 1)) if mask.ndim == 1 else mask > 0
        allowed = reshape(allowed, (length(allowed, 0), *[1] * (4 - allowed.ndim), *lengths(allowed)[1:]))
        lowered = cast(where(allowed, 0.0, node.get("mask_filter_value", -10000.0)), q.dtype)
        bias = lowered if bias is None else bias + lowered
    causal = node.get("unidirectional") and q.shape[1] != 1  # ONNX Runtime lets a single query see every key
    return _attend(node, qkv, keys <= reshape(Iota()(length(q, 1)), (-1, 1)) + past if causal else None, bias, False)


@converts("com.microsoft.Attention")
def _attention(node: NodeDef, x: Symbol, weight: Symbol, *rest: Symbol | None) -> Symbol:
    bias, mask, past, score_bias = [*rest, *[None] * 4][:4]
    if past is not None or len(node.outputs) > 1 or node.get("do_rotary") or node.get("past_present_share_buffer"):
        raise Unconverted("a cache, or rotary embeddings")
    widths = node.get("qkv_hidden_sizes") or [length(weight, 1) // 3] * 3
    parts = split_axis(x @ weight if bias is None else x @ weight + bias, 2, widths)
    return _attend_padded(node, [split_heads(part, node.get("num_heads")) for part in parts], mask, score_bias, 0)


@converts("com.microsoft.MultiHeadAttention")
def _multi_head_attention(node: NodeDef, q: Symbol, *rest: Symbol | None) -> tuple[Symbol, ...]:
    k, v, bias, mask, score_bias, past_keys, past_values = [*rest, *[None] * 7][:7]
    if k is None or v is None or any(x is not None for x in rest[7:]) or len(node.outputs) > 3:
        raise Unconverted("packed inputs, a shared cache, or the scores as an output")
    qkv = [q, k, v]
    if bias is not None:  # keys and values that are split into heads already have theirs
        biases = split_axis(bias, 0, [length(q, 2), length(q, 2), length(bias, 0) - 2 * length(q, 2)])
        qkv = [x + part if x.ndim == 3 else x for x, part in zip(qkv, biases, strict=True)]
    q, k, v = (split_heads(x, node.get("num_heads")) if x.ndim == 3 else swap_heads(x) for x in qkv)
    past: DimSize = 0
    if past_keys is not None and past_values is not None:
        k, v = concatenate([swap_heads(past_keys), k], 1), concatenate([swap_heads(past_values), v], 1)
        past = length(past_keys, 2)
    return _attend_padded(node, [q, k, v], mask, score_bias, past), swap_heads(k), swap_heads(v)


@converts("com.microsoft.GroupQueryAttention")
def _group_query_attention(node: NodeDef, q: Symbol, *rest: Symbol | None) -> tuple[Symbol, ...]:
    k, v, past_keys, past_values, last, total, cos, sin, ids, bias = [*rest, *[None] * 10][:10]
    has_others = any(x is not None for x in rest[10:]) or any(map(node.get, _GROUPED_SETTINGS))
    if last is None or total is None or has_others or node.get("smooth_softmax") == 1 or node.get("causal") == 0:
        raise Unconverted("a soft cap, a sink, a quantized cache, or another setting beyond causal attention")
    heads, shared = node.get("num_heads"), node.get("kv_num_heads")
    if k is None or v is None:
        q, k, v = split_axis(split_heads(q, heads + 2 * shared), 2, [heads, shared, shared])
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)

    # `last` is the index of each row's last key. A first prompt may be padded on the right, and starts at 0 anyway.
    time, last = length(q, 1), reshape(cast(last, INT64), (-1, 1))
    places, start = reshape(Iota()(time), (1, time)), where(reshape(total, ()) == time, 0, last + 1 - time)
    has_past = past_keys is not None and past_keys.shape[2] != 0
    size = _cache_size(past_keys if has_past else None, k, total)
    tracer().check((start < 0) | (last < 0) | (last >= size), last, "seqlens_k holds {}, which does not fit the keys")
    places = places + start if has_past else places
    if node.get("do_rotary") and cos is not None and sin is not None:
        tables = [take(table, places if ids is None else _positions(ids, q), 0) for table in (cos, sin)]
        q, k = (rotated(x, tables, length(cos, 1), node.get("rotary_interleaved")) for x in (q, k))
    if has_past and past_keys is not None and past_values is not None:
        k, v = _appended(past_keys, k, start, size), _appended(past_values, v, start, size)

    keys, places = Iota()(size), reshape(places, (length(places, 0), 1, time, 1))
    allowed = keys <= reshape(last, (-1, 1, 1, 1))
    if has_past:
        allowed &= keys <= places
    if (window := node.get("local_window_size", -1)) >= 0:
        allowed &= keys > places - window
    return _attend(node, [q, k, v], allowed, bias, causal=not has_past), swap_heads(k), swap_heads(v)


def _cache_size(past: Symbol | None, new: Symbol, total: Symbol) -> DimSize:
    """The length of the present keys. It grows by the new keys, unless `total` is known to fit in the past's buffer."""
    if past is not None and total.value is not None:
        needed, capacity = total.value.item(), past.shape[2]
        if differ(needed, capacity + new.shape[1]) and not exceeds(needed, capacity):
            return length(past, 2)
    size = length(new, 1) if past is None else length(past, 2) + length(new, 1)
    message = "total_sequence_length is {}, but must be the number of past and new keys, or follow from shapes"
    tracer().check(total != size, total, message)
    return size


def _appended(past: Symbol, new: Symbol, start: Symbol, size: DimSize) -> Symbol:
    """For each row: `start` past keys, the new ones, and zeros up to `size`. `past` is (batch, heads, time, width)."""
    both, places = concatenate([swap_heads(past), new], 1), Iota()(size)
    batch, count, heads, width = lengths(both)
    sources = minimum(where(places < start, places, places - start + length(past, 2)), count - 1)
    rows = checked_ids(sources + reshape(Iota()(batch), (-1, 1)) * count, batch * count, wrap=False)
    moved = gather_rows(reshape(both, (batch * count, heads, width)), rows, 0)
    return where(reshape(places < start + length(new, 1), (batch, size, 1, 1)), moved, 0)


def _positions(ids: Symbol, x: Symbol) -> Symbol:
    """The positions of the tokens of x, (batch, time, heads, width). A single id is that of the first token."""
    is_offset = all(size == 1 for size in ids.shape)
    return reshape(ids, (1, 1)) + Iota()(length(x, 1)) if is_offset else ids


@converts("com.microsoft.RotaryEmbedding")
def _rotary_embedding(node: NodeDef, x: Symbol, ids: Symbol, cos: Symbol, sin: Symbol) -> Symbol:
    if node.get("is_packed_batching") or node.get("scale", 1.0) != 1:
        raise Unconverted("packed batches, or a scale")
    width = node.get("rotary_embedding_dim")
    pairs = width // 2 if width else length(cos, 1)
    if x.ndim == 4:
        heads = swap_heads(x)
    else:
        heads = reshape(x, (*lengths(x)[:2], -1, length(x, 2) // node.get("num_heads") if width else 2 * pairs))
    y = rotated(heads, [take(table, _positions(ids, heads), 0) for table in (cos, sin)], pairs, node.get("interleaved"))
    return swap_heads(y) if x.ndim == 4 else reshape(y, lengths(x))
