"""Vision transformers: ViT and DINOv2."""

import functools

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
)


@register_family("vit")
def vit(
    keys: Keys,
    *,
    image_size: int | tuple[int, int] = 224,
    patch_size: int | tuple[int, int] = 16,
    num_channels: int = 3,
    hidden_size: int = 768,
    num_hidden_layers: int = 12,
    num_attention_heads: int = 12,
    intermediate_size: int = 3072,
    hidden_act: Activation = "gelu",
    hidden_dropout_prob: float = 0,
    attention_probs_dropout_prob: float = 0,
    layer_norm_eps: float = 1e-12,
    qkv_bias: bool = True,
    id2label: dict[str, str] | None = None,
    num_labels: int = 2,
) -> dict[str, Symbol]:
    """ViT (Dosovitskiy et al., 2021), for images of the size that it was trained on."""
    pixels = sym.variable("pixel_values", shape=(None, num_channels, *_pair(image_size)))
    norm = functools.partial(sym.layer_norm, eps=layer_norm_eps)
    attend = functools.partial(_attention, hidden_size, num_attention_heads, qkv_bias, attention_probs_dropout_prob)

    def block(x: Symbol) -> Symbol:
        x += dropout(attend(norm(x, name="layernorm_before")), hidden_dropout_prob)
        y = sym.fully_connected(norm(x, name="layernorm_after"), intermediate_size, name="intermediate.dense")
        y = sym.fully_connected(ACTIVATIONS[hidden_act](y), hidden_size, name="output.dense")
        return x + dropout(y, hidden_dropout_prob)

    with base_scope(keys, "vit"):
        with sym.scope("embeddings"):
            x = dropout(_embed(pixels, hidden_size, image_size, patch_size, interpolates=False), hidden_dropout_prob)
        with sym.scope("encoder"):
            x = blocks(block, x, "layer", num_hidden_layers)
        x = norm(x, name="layernorm")
    return _image_outputs(keys, x[:, 0], class_count(id2label, num_labels))


@register_family("dinov2")
def dinov2(
    keys: Keys,
    *,
    image_size: int | tuple[int, int] = 224,
    patch_size: int | tuple[int, int] = 14,
    num_channels: int = 3,
    hidden_size: int = 768,
    num_hidden_layers: int = 12,
    num_attention_heads: int = 12,
    mlp_ratio: float = 4,
    use_swiglu_ffn: bool = False,
    hidden_act: Activation = "gelu",
    hidden_dropout_prob: float = 0,
    attention_probs_dropout_prob: float = 0,
    drop_path_rate: float = 0,
    layer_norm_eps: float = 1e-6,
    qkv_bias: bool = True,
    id2label: dict[str, str] | None = None,
    num_labels: int = 2,
) -> dict[str, Symbol]:
    """DINOv2 (Oquab et al., 2024): a ViT with LayerScale, whose positions are interpolated to any image size."""
    pixels = sym.variable("pixel_values", shape=(None, num_channels, None, None))
    norm, inner = functools.partial(sym.layer_norm, eps=layer_norm_eps), int(hidden_size * mlp_ratio)
    attend = functools.partial(_attention, hidden_size, num_attention_heads, qkv_bias, attention_probs_dropout_prob)

    def mlp(x: Symbol) -> Symbol:
        if use_swiglu_ffn:  # two thirds as wide, rounded up to a multiple of 8
            gate, value = sym.split(sym.fully_connected(x, (inner * 2 // 3 + 7) // 8 * 16, name="weights_in"), 2, -1)
            return sym.fully_connected(sym.silu(gate) * value, hidden_size, name="weights_out")
        return sym.fully_connected(
            ACTIVATIONS[hidden_act](sym.fully_connected(x, inner, name="fc1")), hidden_size, name="fc2"
        )

    def branch(y: Symbol, name: str) -> Symbol:
        """LayerScale, then stochastic depth."""
        y *= sym.variable(f"{name}.lambda1", shape=(hidden_size,), wd_mult=0)
        return y * sym.dropout(sym.ones((sym.size(y, 0), 1, 1)), drop_path_rate) if drop_path_rate else y

    def block(x: Symbol) -> Symbol:
        x += branch(dropout(attend(norm(x, name="norm1")), hidden_dropout_prob), "layer_scale1")
        y = norm(x, name="norm2")
        with sym.scope("mlp"):
            y = mlp(y)
        return x + branch(y, "layer_scale2")

    with base_scope(keys, "dinov2"):
        with sym.scope("embeddings"):
            x = dropout(_embed(pixels, hidden_size, image_size, patch_size, interpolates=True), hidden_dropout_prob)
        with sym.scope("encoder"):
            x = blocks(block, x, "layer", num_hidden_layers)
        x = norm(x, name="layernorm")
    # Its classifier reads the mean of the patches beside the class token.
    pooled = sym.concatenate([x[:, 0], x[:, 1:].mean(1)], 1) if "classifier.weight" in keys else x[:, 0]
    return _image_outputs(keys, pooled, class_count(id2label, num_labels))


def _embed(
    pixels: Symbol, width: int, image_size: int | tuple[int, int], patch_size: int | tuple[int, int], interpolates: bool
) -> Symbol:
    """The class token and then the patches, each plus the embedding of its position."""
    rows, columns = (size // patch for size, patch in zip(_pair(image_size), _pair(patch_size), strict=True))
    patches = sym.convolution(pixels, width, patch_size, stride=patch_size, name="patch_embeddings.projection")
    positions = sym.variable("position_embeddings", shape=(1, 1 + rows * columns, width), wd_mult=0)
    grid = positions[:, 1:].reshape(1, rows, columns, width).transpose(0, 3, 1, 2)
    if interpolates:
        grid = sym.resize(grid, [sym.size(patches, 2), sym.size(patches, 3)], mode="bicubic")
    batch, token = sym.size(pixels, 0), sym.variable("cls_token", shape=(1, 1, width), wd_mult=0)
    first = sym.broadcast_to(token + positions[:, :1], (batch, 1, width))
    return sym.concatenate([first, (patches + grid).transpose(0, 2, 3, 1).reshape(batch, -1, width)], 1)


def _attention(width: int, heads: int, bias: bool, rate: float, x: Symbol) -> Symbol:
    with sym.scope("attention"):
        q, k, v = (
            sym.fully_connected(x, width, bias=bias, name=f"attention.{part}") for part in ("query", "key", "value")
        )
        return sym.fully_connected(sym.attention(q, k, v, heads, dropout=rate), width, name="output.dense")


def _image_outputs(keys: Keys, pooled: Symbol, classes: int) -> dict[str, Symbol]:
    outputs = {"pooled": sym.identity(pooled, name="pooled")}
    if "classifier.weight" in keys:
        outputs["logits"] = sym.fully_connected(outputs["pooled"], classes, name="classifier")
    return outputs


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
