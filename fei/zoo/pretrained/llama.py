"""Llama and its relatives: SmolLM2, Qwen2 and Qwen3."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fei import sym
from fei.errors import ModelFileError
from fei.graph.core import Symbol
from fei.ops.nn.rotary import default_frequencies
from fei.zoo.pretrained.family import (
    ACTIVATIONS,
    Activation,
    Keys,
    base_scope,
    blocks,
    language_inputs,
    language_outputs,
    register_family,
    without_padding_gradient,
)

_SCALING_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@register_family("llama")
@register_family("qwen2")
@register_family("qwen3")
def llama(
    keys: Keys,
    *,
    model_type: str = "llama",
    vocab_size: int,
    hidden_size: int,
    intermediate_size: int,
    num_hidden_layers: int,
    num_attention_heads: int,
    num_key_value_heads: int | None = None,
    head_dim: int | None = None,
    hidden_act: Activation = "silu",
    rms_norm_eps: float = 1e-6,
    attention_bias: bool = False,
    mlp_bias: bool = False,
    attention_dropout: float | None = 0,
    tie_word_embeddings: bool = False,
    pad_token_id: int | None = None,
    rope_theta: float = 10000,
    rope_scaling: dict[str, Any] | None = None,
    rope_parameters: dict[str, Any] | None = None,
    partial_rotary_factor: Literal[1] | None = None,
    use_sliding_window: bool = False,
    max_window_layers: int = 28,
    layer_types: Sequence[Literal["full_attention"]] | None = None,
    is_causal: Literal[True] = True,
) -> dict[str, Symbol]:
    """Llama (Touvron et al., 2023): a decoder with RMSNorm, rotary positions, grouped-query attention and SwiGLU.

    Qwen2 adds biases to the queries, keys and values. Qwen3 normalizes each head's queries and keys.
    """
    if use_sliding_window and layer_types is None and max_window_layers < num_hidden_layers:
        raise ModelFileError("fei does not implement a setting of its config.json: use_sliding_window")
    is_qwen2, is_qwen3 = model_type == "qwen2", model_type == "qwen3"
    heads, kv_heads = num_attention_heads, num_key_value_heads or num_attention_heads
    width = head_dim or (128 if is_qwen3 else hidden_size // heads)
    rotary = _rotary_settings({"rope_theta": rope_theta} | (rope_scaling or rope_parameters or {}), width)
    ids, mask, positions = language_inputs()
    norm = functools.partial(sym.rms_norm, eps=rms_norm_eps)

    def project(x: Symbol, part: str, count: int) -> Symbol:
        y = sym.fully_connected(x, count * width, bias=attention_bias or is_qwen2, name=f"{part}_proj")
        if part == "v":
            return y
        if is_qwen3:
            rows = sym.size(y, 0), sym.size(y, 1)
            y = norm(y.reshape(*rows, count, width), name=f"{part}_norm").reshape(*rows, count * width)
        return sym.rotary_embedding(y, positions, count, **rotary)

    def block(x: Symbol) -> Symbol:
        y = norm(x, name="input_layernorm")
        with sym.scope("self_attn"):
            q, k, v = project(y, "q", heads), project(y, "k", kv_heads), project(y, "v", kv_heads)
            y = sym.attention(q, k, v, heads, kv_heads=kv_heads, causal=True, mask=mask, dropout=attention_dropout or 0)
            y = sym.fully_connected(y, hidden_size, bias=attention_bias and not is_qwen2, name="o_proj")
        x += y
        y = norm(x, name="post_attention_layernorm")
        with sym.scope("mlp"):
            gate = sym.fully_connected(y, intermediate_size, bias=mlp_bias, name="gate_proj")
            y = sym.fully_connected(y, intermediate_size, bias=mlp_bias, name="up_proj")
            y = sym.swiglu(gate, y) if hidden_act == "silu" else ACTIVATIONS[hidden_act](gate) * y
            y = sym.fully_connected(y, hidden_size, bias=mlp_bias, name="down_proj")
        return x + y

    with base_scope(keys, "model"):
        tokens = sym.embedding(ids, vocab_size, hidden_size, name="embed_tokens")
        x = without_padding_gradient(tokens, ids, None if pad_token_id is None else pad_token_id % vocab_size)
        x = norm(blocks(block, x, "layers", num_hidden_layers), name="norm")
    return language_outputs(keys, x, vocab_size, tokens.node.inputs[1] if tie_word_embeddings else None)


def _rotary_settings(rope: Mapping[str, Any], width: int) -> dict[str, Any]:
    """The arguments of `sym.rotary_embedding` for a config's rotary settings."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    if str(kind) not in _SCALING_SETTINGS or rope.get("partial_rotary_factor") not in (None, 1):
        raise ModelFileError(
            f"fei does not implement the rotary settings of its config.json, {rope!r:.200}. "
            f"It has the types {', '.join(_SCALING_SETTINGS)}, over the whole of a head"
        )
    names = ("rope_theta", *_SCALING_SETTINGS[kind])
    for name in names:
        if not (isinstance(rope.get(name), int | float) and 0 < rope[name] < math.inf):
            raise ModelFileError(f"its config.json needs a positive {name} among its rotary settings")
    base, *scaling = (rope[name] for name in names)
    if kind == "default":
        return {"base": base}
    frequencies = np.array(default_frequencies(base, width))
    kept = 0.0
    if kind == "llama3":  # pairs that turn often within the original context keep their speed
        low, high, context = scaling[1:]
        kept = np.clip((context * frequencies / math.tau - low) * (1 / (high - low)), 0, 1)
    return {"frequencies": (frequencies * (kept + (1 - kept) / scaling[0])).tolist()}
