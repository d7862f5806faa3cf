"""U-Net, for semantic segmentation."""

from fei import sym
from fei.graph.core import Symbol, function
from fei.graph.validation import check_int
from fei.zoo.blocks import conv_norm


@function
def unet(x: Symbol, classes: int = 2, *, width: int = 64, depth: int = 4) -> Symbol:
    """U-Net (Ronneberger et al., 2015), with padded convolutions and batch norm.

    Args:
        x: Images of shape (batch, channels, height, width).
        classes: The number of classes.
        width: The first level's channels. They double at each level.
        depth: The number of times that the resolution is halved.

    Returns:
        Logits of shape (batch, classes, height, width). Transpose them by (0, 2, 3, 1) for `softmax_cross_entropy`.

    Example:
        >>> logits = fei.zoo.unet(sym.variable("x"), depth=2)
        >>> logits.infer_shape(x=(8, 3, 30, 45)).outputs
        {'head': (8, 2, 30, 45)}
    """
    skips = []
    for level in range(check_int(depth, "depth", 1)):
        with sym.scope(f"down{level + 1}"):
            skips.append(_double_conv(x, width * 2**level))
            x = sym.max_pool(skips[-1], 2, ceil_mode=True)
    with sym.scope("bottom"):
        x = _double_conv(x, width * 2**depth)
    for level, skip in reversed(list(enumerate(skips))):
        with sym.scope(f"up{level + 1}"):
            x = sym.conv_transpose(x, width * 2**level, 2, stride=2, name="enlarge")
            x = x[:, :, : sym.size(skip, 2), : sym.size(skip, 3)]  # crops the extra row or column of an odd size
            x = _double_conv(sym.concatenate([skip, x], 1), width * 2**level)
    return sym.convolution(x, classes, 1, name="head")


def _double_conv(x: Symbol, filters: int) -> Symbol:
    return sym.relu(conv_norm(sym.relu(conv_norm(x, filters, 3, 1)), filters, 3, 2))
