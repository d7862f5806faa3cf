"""Networks of residual blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

from fei import sym
from fei.graph.core import Symbol, function, require
from fei.graph.validation import check_int
from fei.zoo.blocks import conv_norm, pooled_head

# The blocks in each stage.
_IMAGENET = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


@function
def resnet(
    x: Symbol, classes: int = 1000, *, depth: int = 18, shortcut: Literal["pad", "projection"] | None = None
) -> Symbol:
    """ResNet (He et al., 2015): 18, 34, 50, 101 or 152 layers for large images, or 20, 32, 44, 56, ... for CIFAR's.

    Where a block changes shape, its shortcut is a 1×1 convolution, or for CIFAR is padded with zeros, as published.
    """
    require(shortcut in (None, "pad", "projection"), f"shortcut must be 'pad' or 'projection', not {shortcut!r:.80}.")
    if check_int(depth, "depth") in _IMAGENET:
        block, first = (_basic, 64) if depth < 50 else (_bottleneck, 256)
        return pooled_head(_stages(_stem(x), 64, first, _IMAGENET[depth], block, pads=shortcut == "pad"), classes)
    require(depth > 2 and depth % 6 == 2, f"ResNet's depth must be one of {list(_IMAGENET)}, or 6n + 2, not {depth}.")
    with sym.scope("stem"):
        x = sym.relu(conv_norm(x, 16, 3))
    return pooled_head(_stages(x, 16, 16, [depth // 6] * 3, _basic, pads=shortcut != "projection"), classes)


@function
def resnext(x: Symbol, classes: int = 1000, *, depth: int = 50, groups: int = 32, width: int = 4) -> Symbol:
    """ResNeXt (Xie et al., 2016), of depth 50, 101 or 152. The defaults are known as 32×4d."""
    require(depth in (50, 101, 152), f"ResNeXt's depth must be 50, 101 or 152, not {depth!r:.80}.")
    block = functools.partial(_bottleneck, groups=check_int(groups, "groups", 1), width=check_int(width, "width", 1))
    return pooled_head(_stages(_stem(x), 64, 256, _IMAGENET[depth], block, pads=False), classes)


def _stem(x: Symbol) -> Symbol:
    with sym.scope("stem"):
        return sym.max_pool(sym.relu(conv_norm(x, 64, 7, stride=2)), 3, stride=2, pad=1)


def _stages(
    x: Symbol, channels: int, first: int, counts: Sequence[int], block: Callable[[Symbol, int, int], Symbol], pads: bool
) -> Symbol:
    """Each stage after the first halves the image and doubles the channels."""
    for stage, count in enumerate(counts):
        for i in range(count):
            filters, stride = first * 2**stage, 2 if stage and not i else 1
            with sym.scope(f"stage{stage + 1}"), sym.scope(f"block{i + 1}"):
                y = block(x, filters, stride)
                if filters != channels and pads:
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
