"""Transformer text encoders: BERT, RoBERTa, XLM-R and DistilBERT."""

import functools
from collections.abc import Sequence
from typing import Literal

from fei import sym
from fei.graph.core import Symbol
from fei.zoo.pretrained.family import (
    ACTIVATIONS,
    Activation,
    Keys,
    base_scope,
    blocks,
    class_count,
    dropout,
    register_family,
    token_input,
    without_padding_gradient,
)


@register_family("bert")
@register_family("roberta")
@register_family("xlm-roberta")
def bert(
    keys: Keys,
    *,
    model_type: str = "bert",
    vocab_size: int = 30522,
    hidden_size: int = 768,
    num_hidden_layers: int = 12,
    num_attention_heads: int = 12,
    intermediate_size: int = 3072,
    hidden_act: Activation = "gelu",
    hidden_dropout_prob: float = 0.1,
    attention_probs_dropout_prob: float = 0.1,
    max_position_embeddings: int = 512,
    type_vocab_size: int = 2,
    layer_norm_eps: float = 1e-12,
    pad_token_id: int | Literal["default"] | None = "default",
    classifier_dropout: float | None = None,
    architectures: Sequence[str] | None = None,
    id2label: dict[str, str] | None = None,
    num_labels: int = 2,
    position_embedding_type: Literal["absolute"] | None = None,
    is_decoder: Literal[False] = False,
    add_cross_attention: Literal[False] = False,
) -> dict[str, Symbol]:
    """BERT (Devlin et al., 2019). RoBERTa (Liu et al., 2019) and XLM-R differ in their positions and classifier."""
    is_roberta = model_type != "bert"
    pad = int(is_roberta) if pad_token_id == "default" else pad_token_id
    ids, mask = token_input("input_ids"), token_input("attention_mask")
    types = token_input("token_type_ids") if type_vocab_size > 1 else sym.constant(0)
    scope = functools.partial(base_scope, keys, "roberta" if is_roberta else "bert")
    norm = functools.partial(sym.layer_norm, eps=layer_norm_eps, name="LayerNorm")

    def output(y: Symbol, residual: Symbol) -> Symbol:
        with sym.scope("output"):
            return norm(dropout(sym.fully_connected(y, hidden_size, name="dense"), hidden_dropout_prob) + residual)

    def block(x: Symbol) -> Symbol:
        with sym.scope("attention"):
            q, k, v = (sym.fully_connected(x, hidden_size, name=f"self.{part}") for part in ("query", "key", "value"))
            x = output(sym.attention(q, k, v, num_attention_heads, mask=mask, dropout=attention_probs_dropout_prob), x)
        return output(ACTIVATIONS[hidden_act](sym.fully_connected(x, intermediate_size, name="intermediate.dense")), x)

    with scope():
        with sym.scope("embeddings"):
            # RoBERTa counts the tokens that are not padding, from the id after the padding's.
            positions = sym.cumsum(ids != pad, 1) * (ids != pad) + (pad or 0) if is_roberta else _positions(ids)
            x = _embedding(ids, vocab_size, hidden_size, pad, "word_embeddings")
            x += sym.embedding(types, type_vocab_size, hidden_size, name="token_type_embeddings")
            x += _embedding(
                positions, max_position_embeddings, hidden_size, pad if is_roberta else None, "position_embeddings"
            )
            x = dropout(norm(x), hidden_dropout_prob)
        with sym.scope("encoder"):
            x = blocks(block, x, "layer", num_hidden_layers)

    outputs, classes = _encoder_outputs(x, mask), class_count(id2label, num_labels)
    x, rate = outputs["last_hidden_state"], hidden_dropout_prob if classifier_dropout is None else classifier_dropout
    if "classifier.out_proj.weight" in keys:
        first = sym.tanh(sym.fully_connected(dropout(x[:, 0], rate), hidden_size, name="classifier.dense"))
        outputs["logits"] = sym.fully_connected(dropout(first, rate), classes, name="classifier.out_proj")
    elif "classifier.weight" in keys and not _is_for("MultipleChoice", architectures):
        if not _is_for("TokenClassification", architectures):
            with scope():
                x = sym.tanh(sym.fully_connected(x[:, 0], hidden_size, name="pooler.dense"))
        outputs["logits"] = sym.fully_connected(dropout(x, rate), classes, name="classifier")
    return outputs


@register_family("distilbert")
def distilbert(
    keys: Keys,
    *,
    vocab_size: int = 30522,
    dim: int = 768,
    n_layers: int = 6,
    n_heads: int = 12,
    hidden_dim: int = 3072,
    activation: Activation = "gelu",
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    max_position_embeddings: int = 512,
    sinusoidal_pos_embds: bool = False,
    pad_token_id: int | None = 0,
    seq_classif_dropout: float = 0.2,
    architectures: Sequence[str] | None = None,
    id2label: dict[str, str] | None = None,
    num_labels: int = 2,
) -> dict[str, Symbol]:
    """DistilBERT (Sanh et al., 2019): BERT without token types or a pooler."""
    ids, mask = token_input("input_ids"), token_input("attention_mask")
    norm = functools.partial(sym.layer_norm, eps=1e-12)

    def block(x: Symbol) -> Symbol:
        with sym.scope("attention"):
            q, k, v = (sym.fully_connected(x, dim, name=f"{part}_lin") for part in "qkv")
            y = sym.attention(q, k, v, n_heads, mask=mask, dropout=attention_dropout)
            y = sym.fully_connected(y, dim, name="out_lin")
        x = norm(x + y, name="sa_layer_norm")
        with sym.scope("ffn"):
            y = ACTIVATIONS[activation](sym.fully_connected(x, hidden_dim, name="lin1"))
            y = sym.dropout(sym.fully_connected(y, dim, name="lin2"), dropout)
        return norm(x + y, name="output_layer_norm")

    with base_scope(keys, "distilbert"):
        with sym.scope("embeddings"):
            table = sym.variable("position_embeddings.weight", trainable=not sinusoidal_pos_embds)
            x = _embedding(ids, vocab_size, dim, pad_token_id, "word_embeddings")
            x += sym.embedding(_positions(ids), max_position_embeddings, dim, weight=table, name="position_embeddings")
            x = sym.dropout(norm(x, name="LayerNorm"), dropout)
        with sym.scope("transformer"):
            x = blocks(block, x, "layer", n_layers)

    outputs = _encoder_outputs(x, mask)
    if "classifier.weight" in keys and not _is_for("MultipleChoice", architectures):
        x, rate = outputs["last_hidden_state"], dropout
        if "pre_classifier.weight" in keys:
            x, rate = sym.relu(sym.fully_connected(x[:, 0], dim, name="pre_classifier")), seq_classif_dropout
        outputs["logits"] = sym.fully_connected(
            sym.dropout(x, rate), class_count(id2label, num_labels), name="classifier"
        )
    return outputs


def _positions(ids: Symbol) -> Symbol:
    return sym.arange(sym.size(ids, 1))


def _embedding(ids: Symbol, count: int, width: int, pad: int | None, name: str) -> Symbol:
    return without_padding_gradient(sym.embedding(ids, count, width, name=name), ids, pad)


def _encoder_outputs(x: Symbol, mask: Symbol) -> dict[str, Symbol]:
    """Every token's state, and their mean over the tokens that are not masked."""
    x = sym.identity(x, name="last_hidden_state")
    with sym.scope("mean_pooling"):
        is_token = sym.expand_dims(mask != 0, -1)
        mean = sym.where(is_token, x, 0).sum(1) / sym.maximum(is_token.sum(1), 1)
    return {"last_hidden_state": x, "pooled": sym.identity(mean, name="pooled")}


def _is_for(task: str, architectures: Sequence[str] | None) -> bool:
    return any(name.endswith(f"For{task}") for name in architectures or ())
