"""Recurrent layers on padded sequences."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadInput


def test_padding_never_reaches_outputs_or_gradients(path):
    y = sym.lstm(sym.variable("x"), 3, bidirectional=True, lengths=sym.variable("n"))
    module = fei.Module(y, y.sum(), data={"x": (None, None, 2), "n": (None,)})
    x = np.random.default_rng(0).standard_normal((1, 2, 2))
    short = module.forward_backward({"x": x, "n": [2]})["output"], module.get_gradients()
    padded = (
        module.forward_backward({"x": np.concatenate([x, x * np.nan], 1), "n": [2]})["output"],
        module.get_gradients(),
    )
    np.testing.assert_allclose(padded[0], np.pad(short[0], [(0, 0), (0, 2), (0, 0)]), atol=1e-6)
    for name, gradient in short[1].items():
        np.testing.assert_allclose(padded[1][name], gradient, atol=1e-6)
    with pytest.raises(BadInput, match="the length 3 "):
        module.forward_backward({"x": x, "n": [3]})
