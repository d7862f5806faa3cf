import math

import numpy as np

from fei import sym
from tests.ops.table import Row, distinct, normal


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


ROWS = [
    Row("relu", sym.relu, lambda x: x * (x > 0), [distinct(3, 7)]),
    Row("sigmoid", sym.sigmoid, lambda x: (1 + np.tanh(x / 2)) / 2, [normal(3, 7)]),
    Row("softmax", sym.softmax, softmax, [normal(3, 21)]),
    Row("softmax in the middle", lambda x: sym.softmax(x, 1), lambda x: softmax(x, 1), [normal(2, 3, 5)]),
    Row("log_softmax", sym.log_softmax, lambda x: np.log(softmax(x)), [normal(1, 5)]),
    Row("dropout in inference", lambda x: sym.dropout(x, 0.5), lambda x: x, [normal(3, 5)]),
    Row("softplus", sym.softplus, lambda x: np.logaddexp(0, x), [np.linspace(-4, 4, 17)]),
    Row("gelu", sym.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, [np.linspace(-4, 4, 17)]),
    Row(
        "gelu by tanh",
        lambda x: sym.gelu(x, "tanh"),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        [np.linspace(-4, 4, 17)],
    ),
    Row("swiglu", sym.swiglu, lambda gate, x: gate / (1 + np.exp(-gate)) * x, [normal(3, 7), normal(7)]),
    Row("silu", sym.silu, lambda x: x / (1 + np.exp(-x)), [normal(3, 7)]),
    Row("leaky_relu", lambda x: sym.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x), [distinct(3, 7)]),
    Row(
        "prelu",
        lambda x: sym.prelu(x, name="act"),
        lambda x, slope: np.where(x > 0, x, x * slope[:, None]),
        [distinct(2, 3, 5)],
        {"act.slope": normal(3)},
    ),
    Row("elu", lambda x: sym.elu(x, 0.7), lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), [distinct(3, 7)]),
    Row(
        "selu",
        sym.selu,
        lambda x: np.where(x > 0, 1.0507009873554805 * x, 1.7580993408473766 * np.expm1(x)),
        [distinct(3, 7)],
    ),
    Row("hard_sigmoid", sym.hard_sigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1), [np.linspace(-5, 5, 18)]),
    Row("hard_swish", sym.hard_swish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), [np.linspace(-5, 5, 18)]),
]
