"""An operator that is written in NumPy, inside a scan, against the same function in JAX."""

import jax
import numpy as np

import fei
from fei import sym


class Sine(fei.extend.NumpyOp):
    def forward(self, x):
        return np.sin(x)

    def backward(self, cotangent, y, x):
        return cotangent * np.cos(x)


def check_in_a_scan():
    def loss(scan, sine):
        return lambda w, xs: scan(lambda state, x: (sine(state @ w + x), None), xs[0] * 0, xs)[0].sum()

    w, xs = (np.random.default_rng(0).normal(size=shape).astype("float32") / 2 for shape in ((4, 4), (7, 3, 4)))
    value, gradients = fei.value_and_grad(loss(sym.scan, Sine()))(w, xs)
    expected, expected_gradients = jax.value_and_grad(loss(jax.lax.scan, jax.numpy.sin), (0, 1))(w, xs)
    yield from zip(
        ("value", "d weights", "d inputs"), (value, *gradients), (expected, *expected_gradients), strict=True
    )
