"""Attention's input checks and dropout. Its values and gradients are in the operator table."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadArgument, BadInput, ShapeError


def test_an_additive_mask_is_refused():
    x = sym.variable("x")
    executor = fei.bind(sym.attention(x, x, x, 1, mask=sym.variable("m")), data={"x": (1, 2, 3), "m": (1, 2)})
    with pytest.raises(BadInput, match="cannot hold -inf"):
        executor.forward({"x": np.ones((1, 2, 3)), "m": [[0, -np.inf]]})


@pytest.mark.parametrize(("queries", "causal"), [(1, False), (130, False), (130, True)])
def test_dropout_is_that_of_the_weights(queries, causal, path):
    """A layer's random numbers follow from its name, so `sym.dropout` of the same name draws the same ones."""
    rng = np.random.default_rng(0)
    shapes = {"q": (2, queries, 20), "k": (2, 130, 10), "v": (2, 130, 10)}
    params = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    q, k, v = (sym.variable(name, shape=shape) for name, shape in shapes.items())
    mask, cotangent = np.arange(130) < np.array([[130], [40]]), rng.normal(size=shapes["q"])
    fused = sym.attention(q, k, v, 4, kv_heads=2, causal=causal, mask=mask, dropout=0.3, name="layer")

    k, v = (sym.repeat(x.reshape(2, 130, 2, 5), 2, 2) for x in (k, v))
    scores = sym.einsum("bqhd,bkhd->bhqk", q.reshape(2, queries, 4, 5), k) / 5**0.5
    allowed = mask[:, None, None] & (np.tri(queries, 130, dtype=bool) | (not causal))
    weights = sym.dropout(sym.softmax(sym.where(allowed, scores, -np.inf)), 0.3, name="layer")
    results = []
    for y in (fused, sym.einsum("bhqk,bkhd->bqhd", weights, v).reshape(shapes["q"])):
        executor = fei.bind({"y": y}, data={}, params=params, seed=1)
        results.append(executor.forward({}, train=True) | executor.backward({"y": cotangent}))
    for name in "yqkv":
        np.testing.assert_allclose(results[0][name], results[1][name], atol=2e-5)


def test_heads_and_positions_that_do_not_fit():
    x = sym.variable("x", shape=(2, 5, 12))
    with pytest.raises(BadArgument, match="kv_heads must divide heads"):
        sym.attention(x, x, x, 4, kv_heads=3)
    for y, reason in [
        (sym.attention(x, x, x, 4, kv_heads=2), "features for each head"),
        (sym.rotary_embedding(x, sym.arange(4), 2), "positions must be"),
        (sym.rotary_embedding(x, sym.arange(5), 4), "must be even"),
        (sym.rotary_embedding(x, sym.arange(5), 2, width=8), "at most a head's 6"),
    ]:
        with pytest.raises(ShapeError, match=reason):
            y.infer_shape()
