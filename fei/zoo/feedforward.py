"""Networks that are one chain of layers."""

from collections.abc import Sequence

from fei import sym
from fei.graph.core import Symbol, function, require
from fei.zoo.blocks import conv_norm

# The convolutions in each of the five stages.
_VGG = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


@function
def mlp(x: Symbol, classes: int = 10, *, hidden: Sequence[int] = (128, 64), dropout: float = 0) -> Symbol:
    """Dense layers with ReLU between them, on each row flattened."""
    x = sym.flatten(x)
    for number, units in enumerate(hidden, 1):
        x = sym.relu(sym.fully_connected(x, units, name=f"fc{number}"))
        x = sym.dropout(x, dropout) if dropout else x
    return sym.fully_connected(x, classes, name=f"fc{len(hidden) + 1}")


@function
def lenet(x: Symbol, classes: int = 10) -> Symbol:
    """LeNet (LeCun et al., 1998) with ReLU and 20, 50 and 500 units, for images of about 28×28."""
    x = sym.max_pool(sym.relu(sym.convolution(x, 20, 5, name="conv1")), 2)
    x = sym.max_pool(sym.relu(sym.convolution(x, 50, 5, name="conv2")), 2)
    return mlp(x, classes, hidden=[500])


@function
def vgg(
    x: Symbol,
    classes: int = 1000,
    *,
    depth: int = 16,
    batch_norm: bool = False,
    width: int = 64,
    hidden: int = 4096,
    dropout: float = 0.5,
) -> Symbol:
    """VGG (Simonyan and Zisserman, 2014), of depth 11, 13, 16 or 19, for images of 32×32 or more."""
    require(depth in _VGG, f"VGG's depth must be one of {list(_VGG)}, not {depth!r:.80}.")
    for stage, count in enumerate(_VGG[depth]):
        with sym.scope(f"stage{stage + 1}"):
            filters = width * min(2**stage, 8)
            for i in range(1, count + 1):
                x = (
                    conv_norm(x, filters, 3, i)
                    if batch_norm
                    else sym.convolution(x, filters, 3, pad=1, name=f"conv{i}")
                )
                x = sym.relu(x)
            x = sym.max_pool(x, 2)
    return mlp(x, classes, hidden=[hidden, hidden], dropout=dropout)
