"""MobileNetV2."""

from fei import sym
from fei.graph.core import Symbol, function
from fei.graph.validation import check_number
from fei.zoo.blocks import conv_norm, pooled_head

# For each stage: the expansion factor, the output channels, the number of blocks and the first block's stride.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


@function
def mobilenet_v2(x: Symbol, classes: int = 1000, *, width: float = 1, dropout: float = 0.2) -> Symbol:
    """MobileNetV2 (Sandler et al., 2018), built from inverted residual blocks.

    Args:
        x: Images of shape (batch, channels, height, width).
        classes: The number of classes.
        width: The width multiplier, which scales the channels.
        dropout: The dropout rate before the last layer.

    Returns:
        Logits of shape (batch, classes).

    Example:
        >>> logits = fei.zoo.mobilenet_v2(sym.variable("x"), width=0.5)
        >>> logits.infer_shape(x=(8, 3, 224, 224)).outputs
        {'head': (8, 1000)}
    """
    channels = _round_channels(32 * check_number(width, "width", 0))
    with sym.scope("stem"):
        x = sym.clip(conv_norm(x, channels, 3, stride=2), 0, 6)
    for stage, (expansion, base, count, first_stride) in enumerate(_STAGES, 1):
        for i in range(count):
            inner, filters, stride = channels * expansion, _round_channels(base * width), 1 if i else first_stride
            with sym.scope(f"stage{stage}"), sym.scope(f"block{i + 1}"):
                y = sym.clip(conv_norm(x, inner, 1, 1), 0, 6) if expansion > 1 else x
                y = sym.clip(conv_norm(y, inner, 3, 2, stride=stride, groups=inner), 0, 6)
                y = conv_norm(y, filters, 1, 3)
                x, channels = y + x if stride == 1 and filters == channels else y, filters
    with sym.scope("top"):
        x = sym.clip(conv_norm(x, _round_channels(1280 * max(width, 1)), 1), 0, 6)
    return pooled_head(x, classes, dropout)


def _round_channels(channels: float) -> int:
    """Rounds to the nearest multiple of 8, but up where that would lose more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)
