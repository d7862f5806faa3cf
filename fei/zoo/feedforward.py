"""Sequential networks: the multilayer perceptron, LeNet and VGG."""

from collections.abc import Sequence

from fei import sym
from fei.graph.core import Symbol, function, require
from fei.zoo.blocks import conv_norm, maybe_dropout

# The number of convolutions in each of the five stages, by depth.
_VGG = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


@function
def mlp(x: Symbol, classes: int = 10, *, hidden: Sequence[int] = (128, 64), dropout: float = 0) -> Symbol:
    """A multilayer perceptron with ReLU activations.

    Args:
        x: Inputs of shape (batch, ...). Each sample is flattened.
        classes: The number of classes.
        hidden: The size of each hidden layer.
        dropout: The dropout rate after each hidden layer.

    Returns:
        Logits of shape (batch, classes).

    Example:
        >>> logits = fei.zoo.mlp(sym.variable("x"), hidden=[32])
        >>> logits.infer_shape(x=(8, 28, 28)).outputs
        {'fc2': (8, 10)}
    """
    x = sym.flatten(x)
    for number, units in enumerate(hidden, 1):
        x = maybe_dropout(sym.relu(sym.fully_connected(x, units, name=f"fc{number}")), dropout)
    return sym.fully_connected(x, classes, name=f"fc{len(hidden) + 1}")


@function
def lenet(x: Symbol, classes: int = 10) -> Symbol:
    """LeNet (LeCun et al., 1998), with ReLU, 20 and 50 filters, and 500 hidden units.

    Args:
        x: Images of shape (batch, channels, height, width), about 28×28.
        classes: The number of classes.

    Returns:
        Logits of shape (batch, classes).

    Example:
        >>> logits = fei.zoo.lenet(sym.variable("x"))
        >>> logits.infer_shape(x=(8, 1, 28, 28)).outputs
        {'fc2': (8, 10)}
    """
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
    """VGG (Simonyan and Zisserman, 2014).

    Args:
        x: Images of shape (batch, channels, height, width), 32×32 or larger.
        classes: The number of classes.
        depth: The number of layers: 11, 13, 16 or 19.
        batch_norm: Whether batch norm follows each convolution.
        width: The first stage's channels. They double at each stage, up to `8 * width`.
        hidden: The size of the two hidden dense layers.
        dropout: The dropout rate after those layers.

    Returns:
        Logits of shape (batch, classes).

    Example:
        >>> logits = fei.zoo.vgg(sym.variable("x"), 10, depth=11)
        >>> logits.infer_shape(x=(8, 3, 32, 32)).outputs
        {'fc3': (8, 10)}
    """
    require(depth in _VGG, f"VGG's depth must be one of {list(_VGG)}, not {depth!r:.80}.")
    for stage, count in enumerate(_VGG[depth]):
        with sym.scope(f"stage{stage + 1}"):
            filters = width * min(2**stage, 8)
            for i in range(1, count + 1):
                if batch_norm:
                    x = sym.relu(conv_norm(x, filters, 3, i))
                else:
                    x = sym.relu(sym.convolution(x, filters, 3, pad=1, name=f"conv{i}"))
            x = sym.max_pool(x, 2)
    return mlp(x, classes, hidden=[hidden, hidden], dropout=dropout)
