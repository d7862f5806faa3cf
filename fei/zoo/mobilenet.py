"""MobileNetV2."""

from fei import sym
from fei.graph.core import Symbol, function
from fei.graph.validation import check_number
from fei.zoo.blocks import conv_norm, pooled_head

# For each stage: the expansion, the channels, the blocks and the first block's stride.
_MOBILE = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


@function
def mobilenet_v2(x: Symbol, classes: int = 1000, *, width: float = 1, dropout: float = 0.2) -> Symbol:
    """MobileNetV2 (Sandler et al., 2018). `width` scales the channels."""
    channels = _rounded(32 * check_number(width, "width", 0))
    with sym.scope("stem"):
        x = sym.clip(conv_norm(x, channels, 3, stride=2), 0, 6)
    for stage, (expansion, base, count, first_stride) in enumerate(_MOBILE, 1):
        for i in range(count):
            inner, filters, stride = channels * expansion, _rounded(base * width), 1 if i else first_stride
            with sym.scope(f"stage{stage}"), sym.scope(f"block{i + 1}"):
                y = sym.clip(conv_norm(x, inner, 1, 1), 0, 6) if expansion > 1 else x
                y = sym.clip(conv_norm(y, inner, 3, 2, stride=stride, groups=inner), 0, 6)
                y = conv_norm(y, filters, 1, 3)
                x, channels = y + x if stride == 1 and filters == channels else y, filters
    with sym.scope("top"):
        x = sym.clip(conv_norm(x, _rounded(1280 * max(width, 1)), 1), 0, 6)
    return pooled_head(x, classes, dropout)


def _rounded(channels: float) -> int:
    """The nearest multiple of 8 that loses less than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)
