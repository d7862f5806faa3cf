"""Attention, and rotary position embeddings."""

import math
from collections.abc import Sequence

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.control_flow import CONTROL, Outer, RunBody
from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.reader.tensors import dtype_of
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import exceeds
from fei.graph.types import BOOL, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.math.hyperbolic import tanh
from fei.ops.math.logic import where
from fei.ops.nn.activation import softmax
from fei.ops.nn.rotary import Rotate
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take
from fei.ops.tensor.manipulation import repeat, swapaxes
from fei.ops.tensor.padding import pad
from fei.ops.tensor.slicing import concatenate, slice_axis


def split_heads(x: Symbol, heads: int) -> Symbol:
    """Reshape (batch, time, features) to (batch, heads, time, width)."""
    return swapaxes(reshape(x, (*lengths(x)[:2], heads, length(x, 2) // heads)), 1, 2)


def merge_heads(x: Symbol) -> Symbol:
    """The inverse of `split_heads`."""
    batch, heads, time, width = lengths(x)
    return reshape(swapaxes(x, 1, 2), (batch, time, heads * width))


@converts("Attention")
def _attention(node: NodeDef, q: Symbol, k: Symbol, v: Symbol, *rest: Symbol | None) -> tuple[Symbol, ...]:
    mask, past_keys, past_values, counts = [*rest, *[None] * 4][:4]
    if is_flat := q.ndim == 3:
        q, k, v = split_heads(q, node.get("q_num_heads")), *(split_heads(x, node.get("kv_num_heads")) for x in (k, v))
    offset: DimSize = 0  # how many keys come before the first query
    if past_keys is not None and past_values is not None:
        k, v, offset = concatenate([past_keys, k], 2), concatenate([past_values, v], 2), length(past_keys, 2)
    keys, conditions = Iota()(length(k, 2)), []
    if counts is not None:
        counts = reshape(counts, (-1, 1, 1, 1))
        conditions, offset = [keys < counts], counts - length(q, 2)
    conditions += _in_reach(node, keys - (reshape(Iota()(length(q, 2)), (-1, 1)) + offset))

    heads, width, shared = static_shape((q.shape[1], q.shape[3], k.shape[1]))
    all_keys, all_values = (x if heads == shared else repeat(x, heads // shared, 1) for x in (k, v))
    raw = q @ swapaxes(all_keys, 2, 3) * float(node.get("scale", width**-0.5))
    capped = scores = tanh(raw / cap) * cap if (cap := node.get("softcap")) else raw
    if mask is not None:
        mask = _full_length(mask if mask.dtype == BOOL else cast(mask, q.dtype), length(k, 2))
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    for condition in conditions:
        scores = where(condition, scores, -math.inf)
    if mask is None and counts is None and node.get("left_window_size", -1) < 0:
        weights = softmax(scores)
    else:  # a query that may attend to nothing gives zeros
        is_empty = scores.max(-1, keepdims=True) == -math.inf
        weights = where(is_empty, 0, softmax(where(is_empty, 0, scores)))
    y = cast(weights @ all_values, q.dtype)
    return merge_heads(y) if is_flat else y, k, v, (raw, capped, scores, weights)[node.get("qk_matmul_output_mode", 0)]


def _flex_attention(node: NodeDef, run: RunBody, outer: Outer, q: Symbol, k: Symbol, v: Symbol) -> list[Symbol]:
    def modified(x: Symbol, key: str) -> Symbol:
        return x if key not in node.attributes else run(node.attributes[key], [x], outer)[0]

    heads, width, shared = static_shape((q.shape[1], q.shape[3], k.shape[1]))
    k, v = (x if heads == shared else repeat(x, heads // shared, 1) for x in (k, v))
    scores = q @ swapaxes(k, 2, 3) * float(node.get("scale", width**-0.5))
    if code := node.get("softmax_precision"):
        scores = cast(scores, dtype_of(code, "its softmax"))
    return [cast(modified(softmax(modified(scores, "score_mod")), "prob_mod") @ v, q.dtype)]


CONTROL["ai.onnx.preview.FlexAttention"] = _flex_attention  # it runs subgraphs too


def _in_reach(node: NodeDef, ahead: Symbol) -> Sequence[Symbol]:
    """The causal and sliding-window masks, given each key's position minus its query's."""
    left, right = node.get("left_window_size", -1), 0 if node.get("is_causal") else node.get("right_window_size", -1)
    return [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)


def _full_length(mask: Symbol, keys: DimSize) -> Symbol:
    """Pad a mask that is shorter than the keys, so that it excludes the remaining keys."""
    if mask.ndim == 0:
        return mask
    missing = keys - length(mask, -1)
    if mask.shape[-1] == 1 and (isinstance(missing, Symbol) or missing):
        raise Unconverted("a mask for one key, which might be meant for all")
    return pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, missing)], constant_values=mask.dtype != BOOL and -math.inf)


def rotated(x: Symbol, tables: Sequence[Symbol], pairs: DimSize, interleaved: int | None) -> Symbol:
    """Rotate (batch, time, heads, width) by the first `pairs` cosines and sines of each token."""
    if any(table.ndim != 3 or exceeds(pairs, table.shape[2]) for table in tables if isinstance(pairs, int)):
        raise ShapeError(f"it needs {pairs} cosines and sines for each token")
    return Rotate(bool(interleaved))(x, *(slice_axis(table, 2, 0, pairs) for table in tables))


@converts("RotaryEmbedding")
def _rotary_embedding(node: NodeDef, x: Symbol, cos: Symbol, sin: Symbol, ids: Symbol | None = None) -> Symbol:
    heads = swapaxes(split_heads(x, node.get("num_heads")) if x.ndim == 3 else x, 1, 2)
    pairs = (node.get("rotary_embedding_dim") or length(heads, 3)) // 2
    y = rotated(heads, [t if ids is None else take(t, ids, 0) for t in (cos, sin)], pairs, node.get("interleaved"))
    return reshape(y, lengths(x)) if x.ndim == 3 else swapaxes(y, 1, 2)
