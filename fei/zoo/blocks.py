"""Building blocks that several networks share."""

from fei import sym
from fei.graph.core import Symbol


def conv_norm(x: Symbol, filters: int, kernel: int, suffix: object = "", *, stride: int = 1, groups: int = 1) -> Symbol:
    """A convolution with "same" padding, then batch norm. It has no bias, which batch norm would cancel."""
    pad = kernel // 2
    x = sym.convolution(x, filters, kernel, stride=stride, pad=pad, groups=groups, bias=False, name=f"conv{suffix}")
    return sym.batch_norm(x, name=f"norm{suffix}")


def pooled_head(x: Symbol, classes: int, dropout: float = 0) -> Symbol:
    """A classification head: global average pooling, dropout and a dense layer."""
    x = sym.global_avg_pool(x, name="pooled")
    return sym.fully_connected(maybe_dropout(x, dropout), classes, name="head")


def maybe_dropout(x: Symbol, rate: float) -> Symbol:
    """Dropout that adds no node at a rate of 0."""
    return sym.dropout(x, rate) if rate else x
