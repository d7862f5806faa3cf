"""GPT-2."""

import functools
from typing import Literal

from fei import sym
from fei.graph.core import Symbol
from fei.zoo.pretrained.family import (
    ACTIVATIONS,
    Activation,
    Keys,
    base_scope,
    blocks,
    dropout,
    language_inputs,
    language_outputs,
    register_family,
)


@register_family("gpt2")
def gpt2(
    keys: Keys,
    *,
    vocab_size: int = 50257,
    n_positions: int = 1024,
    n_embd: int = 768,
    n_layer: int = 12,
    n_head: int = 12,
    n_inner: int | None = None,
    activation_function: Activation = "gelu_new",
    embd_pdrop: float = 0.1,
    attn_pdrop: float = 0.1,
    resid_pdrop: float = 0.1,
    layer_norm_epsilon: float = 1e-5,
    tie_word_embeddings: bool = True,
    scale_attn_weights: Literal[True] = True,
    scale_attn_by_inverse_layer_idx: Literal[False] = False,
    add_cross_attention: Literal[False] = False,
    is_causal: Literal[True] = True,
) -> dict[str, Symbol]:
    """GPT-2 (Radford et al., 2019): a decoder with learned positions, and a layer norm before each branch."""
    ids, mask, positions = language_inputs()
    norm, inner = functools.partial(sym.layer_norm, eps=layer_norm_epsilon), n_inner or 4 * n_embd

    def block(x: Symbol) -> Symbol:
        y = norm(x, name="ln_1")
        with sym.scope("attn"):
            q, k, v = sym.split(_dense(y, n_embd, 3 * n_embd, "c_attn"), 3, -1)
            y = sym.attention(q, k, v, n_head, causal=True, mask=mask, dropout=attn_pdrop)
            y = dropout(_dense(y, n_embd, n_embd, "c_proj"), resid_pdrop)
        x += y
        y = norm(x, name="ln_2")
        with sym.scope("mlp"):
            y = ACTIVATIONS[activation_function](_dense(y, n_embd, inner, "c_fc"))
            y = dropout(_dense(y, inner, n_embd, "c_proj"), resid_pdrop)
        return x + y

    with base_scope(keys, "transformer"):
        tokens = sym.embedding(ids, vocab_size, n_embd, name="wte")
        x = dropout(tokens + sym.embedding(positions, n_positions, n_embd, name="wpe"), embd_pdrop)
        x = norm(blocks(block, x, "h", n_layer), name="ln_f")
    return language_outputs(keys, x, vocab_size, tokens.node.inputs[1] if tie_word_embeddings else None)


def _dense(x: Symbol, features: int, units: int, name: str) -> Symbol:
    """A dense layer whose weight is stored as (features, units), which transformers calls Conv1D."""
    weight = sym.variable(f"{name}.weight", shape=(features, units))
    y = sym.matmul(x, weight, name=name)
    with sym.scope(name):
        return y + sym.variable("bias", shape=(units,), wd_mult=0)
