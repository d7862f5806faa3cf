"""TabM, a network for tables."""

import numpy as np

from fei import init, sym
from fei.graph.core import Symbol, function, require
from fei.graph.validation import check_int, check_number
from fei.zoo.blocks import maybe_dropout


@function
def tabm(
    x: Symbol,
    units: int = 1,
    *,
    numbers: int = 0,
    members: int = 16,
    width: int = 256,
    depth: int = 2,
    bins: int = 48,
    embedding: int = 8,
    dropout: float = 0.1,
    input_dropout: float = 0,
    label_mean: float = 0,
    label_scale: float = 1,
) -> Symbol:
    """TabM (Gorishniy et al., 2024): an ensemble of MLPs that share their matrices, with embeddings of numbers.

    Give the result straight to a built-in loss, which then trains each member alone. See `sym.ensemble_mean`.

    Args:
        x: (batch, features), as `fei.data.csv` gives them with `scaling="robust"`.
        units: The number of classes, or of numbers to predict.
        numbers: How many leading features are continuous, and get an embedding. In a config, `$numbers`.
        members: The number of MLPs.
        width, depth: The size and the number of the hidden layers.
        bins, embedding: An embedding is a piecewise linear function, of `bins` pieces, to `embedding` values.
        dropout: The dropout rate after each hidden layer.
        input_dropout: The rate at which each member drops features, which helps where many say the same.
        label_mean, label_scale: For a regression, these bring the answer from about ±1 to the label's units.

    Returns:
        Logits or predictions of shape (batch, units): the members' mean.

    Example:
        >>> fei.zoo.tabm(sym.variable("x"), 3, numbers=2).infer_shape(x=(8, 5)).outputs
        {'mean': (8, 3)}
    """
    units, members, width = (check_int(n, "units, members and width", 1) for n in (units, members, width))
    require(check_number(label_scale, "label_scale", 0) > 0, "label_scale must be above 0.")
    if check_int(numbers, "numbers", 0) and check_int(embedding, "embedding", 0):
        with sym.scope("embedding"):
            x = sym.concatenate([x, _piecewise_linear(x[:, :numbers], numbers, bins, embedding)], axis=1)
    x = maybe_dropout(sym.ensemble_inputs(x, members, name="inputs"), input_dropout)
    for number in range(1, check_int(depth, "depth", 1) + 1):
        with sym.scope(f"layer{number}"):
            shared = sym.variable("weight", init=init.Xavier(fan="in", gain=3**-0.5))
            scale = sym.variable("scale", shape=(members, 1, width), init=init.Ones(), wd_mult=0)
            bias = sym.variable("bias", shape=(members, 1, width), init=init.Uniform(width**-0.5), wd_mult=0)
            x = sym.fully_connected(x, width, weight=shared, bias=False, name="fc") * scale + bias
            x = maybe_dropout(sym.relu(x), dropout)
    with sym.scope("heads"):
        weight = sym.variable("weight", shape=(members, width, units), init=init.Uniform(width**-0.5))
        x = x @ weight + sym.variable("bias", shape=(members, 1, units), init=init.Zeros(), wd_mult=0)
        x = x if (label_mean, label_scale) == (0, 1) else x * label_scale + label_mean
    return sym.ensemble_mean(x, name="mean")


def _piecewise_linear(x: Symbol, count: int, bins: int, size: int) -> Symbol:
    """From (batch, count) to (batch, count * size)."""
    # Bins widen from the median out to 50 interquartile ranges, and so resolve a long tail that the clip has squeezed.
    edges = np.sinh(np.linspace(-6, 6, check_int(bins, "bins", 1) + 1)) / 4
    edges /= np.hypot(1, edges / 3)  # the smooth clip of robust scaling
    filled = sym.clip((sym.expand_dims(x.T, 2) - edges[:-1]) * (1 / np.diff(edges)), 0, 1) - 0.5
    weight = sym.variable("weight", shape=(count, bins, size), init=init.Uniform(bins**-0.5))
    return sym.flatten((filled @ weight).transpose(1, 0, 2))
