"""Attention's input checks. Its values and gradients are in the operator table."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadInput


def test_an_additive_mask_is_refused():
    x = sym.variable("x")
    executor = fei.bind(sym.attention(x, x, x, 1, mask=sym.variable("m")), data={"x": (1, 2, 3), "m": (1, 2)})
    with pytest.raises(BadInput, match="cannot hold -inf"):
        executor.forward({"x": np.ones((1, 2, 3)), "m": [[0, -np.inf]]})
