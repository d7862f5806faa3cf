"""Networks that classify every pixel."""

from fei import sym
from fei.graph.core import Symbol, function
from fei.graph.validation import check_int
from fei.zoo.blocks import conv_norm


@function
def unet(x: Symbol, classes: int = 2, *, width: int = 64, depth: int = 4) -> Symbol:
    """U-Net (Ronneberger et al., 2015), with padding and batch norm. It halves the image `depth` times.

    The logits are (batch, classes, height, width), so transpose them by (0, 2, 3, 1) for `softmax_cross_entropy`.
    """
    skips = []
    for level in range(check_int(depth, "depth", 1)):
        with sym.scope(f"down{level + 1}"):
            skips.append(_twice(x, width * 2**level))
            x = sym.max_pool(skips[-1], 2, ceil_mode=True)
    with sym.scope("bottom"):
        x = _twice(x, width * 2**depth)
    for level, skip in reversed(list(enumerate(skips))):
        with sym.scope(f"up{level + 1}"):
            x = sym.conv_transpose(x, width * 2**level, 2, stride=2, name="enlarge")
            x = x[:, :, : sym.size(skip, 2), : sym.size(skip, 3)]  # an odd size came back one too large
            x = _twice(sym.concatenate([skip, x], 1), width * 2**level)
    return sym.convolution(x, classes, 1, name="head")


def _twice(x: Symbol, filters: int) -> Symbol:
    return sym.relu(conv_norm(sym.relu(conv_norm(x, filters, 3, 1)), filters, 3, 2))
