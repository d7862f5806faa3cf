"""ResNet and ResNeXt."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

from fei import sym
from fei.graph.core import Symbol, function, require
from fei.graph.validation import check_int
from fei.zoo.blocks import conv_norm, pooled_head

# The number of blocks in each stage, by depth.
_IMAGENET = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


@function
def resnet(
    x: Symbol, classes: int = 1000, *, depth: int = 18, shortcut: Literal["pad", "projection"] | None = None
) -> Symbol:
    """ResNet (He et al., 2015).

    Args:
        x: Images of shape (batch, channels, height, width).
        classes: The number of classes.
        depth: The number of layers: 18, 34, 50, 101 or 152 for large images, or any other 6n + 2 (20, 32, 44, 56, ...)
            for the CIFAR variant.
        shortcut: The shortcut where a block changes shape: a 1×1 convolution ("projection") or zero padding ("pad").
            The default is as published: "pad" for CIFAR, and "projection" otherwise.

    Returns:
        Logits of shape (batch, classes).

    Example:
        >>> logits = fei.zoo.resnet(sym.variable("x"), 10, depth=20)
        >>> logits.infer_shape(x=(8, 3, 32, 32)).outputs
        {'head': (8, 10)}
    """
    require(shortcut in (None, "pad", "projection"), f"shortcut must be 'pad' or 'projection', not {shortcut!r:.80}.")
    if check_int(depth, "depth") in _IMAGENET:
        block, base = (_basic, 64) if depth < 50 else (_bottleneck, 256)
        return pooled_head(_stages(_stem(x), 64, base, _IMAGENET[depth], block, pad=shortcut == "pad"), classes)
    require(depth > 2 and depth % 6 == 2, f"ResNet's depth must be one of {list(_IMAGENET)}, or 6n + 2, not {depth}.")
    with sym.scope("stem"):
        x = sym.relu(conv_norm(x, 16, 3))
    return pooled_head(_stages(x, 16, 16, [depth // 6] * 3, _basic, pad=shortcut != "projection"), classes)


@function
def resnext(x: Symbol, classes: int = 1000, *, depth: int = 50, groups: int = 32, width: int = 4) -> Symbol:
    """ResNeXt (Xie et al., 2016). The defaults give ResNeXt-50 32×4d.

    Args:
        x: Images of shape (batch, channels, height, width).
        classes: The number of classes.
        depth: The number of layers: 50, 101 or 152.
        groups: The cardinality: the number of groups in each 3×3 convolution.
        width: The channels of each group in the first stage.

    Returns:
        Logits of shape (batch, classes).

    Example:
        >>> logits = fei.zoo.resnext(sym.variable("x"))
        >>> logits.infer_shape(x=(8, 3, 224, 224)).outputs
        {'head': (8, 1000)}
    """
    require(depth in (50, 101, 152), f"ResNeXt's depth must be 50, 101 or 152, not {depth!r:.80}.")
    block = functools.partial(_bottleneck, groups=check_int(groups, "groups", 1), width=check_int(width, "width", 1))
    return pooled_head(_stages(_stem(x), 64, 256, _IMAGENET[depth], block, pad=False), classes)


def _stem(x: Symbol) -> Symbol:
    with sym.scope("stem"):
        return sym.max_pool(sym.relu(conv_norm(x, 64, 7, stride=2)), 3, stride=2, pad=1)


def _stages(
    x: Symbol, channels: int, base: int, counts: Sequence[int], block: Callable[[Symbol, int, int], Symbol], pad: bool
) -> Symbol:
    """Stacks residual stages on an input with `channels` channels.

    The first stage has `base` channels, and each later one halves the resolution and doubles the channels. With `pad`,
    a shortcut that changes shape is zero-padded instead of projected.
    """
    for stage, count in enumerate(counts):
        for i in range(count):
            filters, stride = base * 2**stage, 2 if stage and not i else 1
            with sym.scope(f"stage{stage + 1}"), sym.scope(f"block{i + 1}"):
                y = block(x, filters, stride)
                if filters != channels and pad:
                    x = sym.pad(x[:, :, ::stride, ::stride], [(0, 0), (0, filters - channels), (0, 0), (0, 0)])
                elif filters != channels:
                    x = conv_norm(x, filters, 1, "_shortcut", stride=stride)
                x, channels = sym.relu(y + x), filters
    return x


def _basic(x: Symbol, filters: int, stride: int) -> Symbol:
    return conv_norm(sym.relu(conv_norm(x, filters, 3, 1, stride=stride)), filters, 3, 2)


def _bottleneck(x: Symbol, filters: int, stride: int, groups: int = 1, width: int = 64) -> Symbol:
    inner = filters // 256 * groups * width
    x = sym.relu(conv_norm(x, inner, 1, 1))
    x = sym.relu(conv_norm(x, inner, 3, 2, stride=stride, groups=groups))
    return conv_norm(x, filters, 1, 3)
