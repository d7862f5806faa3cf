"""What several networks are built from."""

from fei import sym
from fei.graph.core import Symbol


def conv_norm(x: Symbol, filters: int, kernel: int, suffix: object = "", *, stride: int = 1, groups: int = 1) -> Symbol:
    """A convolution that keeps the image's size but for its stride, then batch norm, which makes a bias useless."""
    x = sym.convolution(
        x, filters, kernel, stride=stride, pad=kernel // 2, groups=groups, bias=False, name=f"conv{suffix}"
    )
    return sym.batch_norm(x, name=f"norm{suffix}")


def pooled_head(x: Symbol, classes: int, dropout: float = 0) -> Symbol:
    x = sym.global_avg_pool(x, name="pooled")
    return sym.fully_connected(sym.dropout(x, dropout) if dropout else x, classes, name="head")
