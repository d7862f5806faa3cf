"""The attention kernels, against the same formulas in NumPy at double precision."""

import numpy as np
import pytest

from fei.backend.cpu import lowering  # noqa: F401 (registers the kernels)
from fei.backend.cpu.registry import select_kernel
from fei.graph.tracer import Tracer
from fei.graph.types import TensorType
from fei.ops.nn.attention import AttentionGrad, FusedAttention
from tests.backend.cpu.kernel_runner import run

LOWEST = float(np.finfo("float32").min)
NO_MASK, NO_BIAS = np.array(True), np.zeros((), "float32")


def call(op, *arrays, threads):
    symbols = [Tracer().input("x", TensorType(x.shape, x.dtype)) for x in arrays]
    return run(select_kernel(op, symbols).make(), *(x.astype("float32") for x in arrays), threads=threads)


def fused(settings, inputs, dy, threads=1):
    outputs = call(FusedAttention(**settings), *inputs, threads=threads)
    return outputs[0], *call(AttentionGrad(**settings), *inputs, dy, *outputs, threads=threads)


@np.errstate(all="ignore")
def expected(settings, inputs, dy):
    op, (mask, bias) = FusedAttention(**settings), inputs[3:]
    q, k, v, dy = (x.astype(float).swapaxes(1, 2) for x in (*inputs[:3], dy))
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    allowed = mask & (np.tri(q.shape[2], k.shape[2], dtype=bool) | (not op.causal))
    scores = np.where(allowed, q @ k.mT * op.scale, LOWEST if op.fill is None else op.fill) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    weights = np.where(allowed | (op.fill is not None), weights, 0)
    weights = np.where(np.isnan(weights) & op.nan_to_zero, 0, weights)
    dscores = dy @ v.mT
    dscores = np.where(allowed, weights * (dscores - (dscores * weights).sum(-1, keepdims=True)), 0) * op.scale
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (dscores.mT @ q, weights.mT @ dy))
    return [x.swapaxes(1, 2) for x in (weights @ v, dscores @ k, dk, dv)]


def tensors(rng, batch, heads, queries, keys, width, value_width):
    sizes = [(queries, width), (keys, width), (keys, value_width), (queries, value_width)]
    return [rng.standard_normal((batch, time, heads, size), "float32") for time, size in sizes]


def assert_close(actual, wanted):
    for a, b in zip(actual, wanted, strict=False):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.nanmax(np.abs(b), initial=1))


@pytest.mark.usefixtures("every_width")
def test_random_shapes_masks_and_threads():
    rng = np.random.default_rng(0)
    for trial in range(40):
        batch, heads = rng.integers(1, 4, 2)
        queries, keys = rng.choice([1, 2, 7, 16, 33, 64, 97, 130, 211], 2)
        width, value_width = rng.choice([1, 3, 8, 20, 32, 67, 300 if trial % 8 == 0 else 5], 2)
        *inputs, dy = tensors(rng, batch, heads, queries, keys, width, value_width)
        shapes = [np.where(rng.random(4) < 0.6, (batch, heads, queries, keys), 1) for _ in range(2)]
        mask = rng.random(shapes[0]) < rng.choice([0.03, 0.7]) if trial % 3 else NO_MASK
        settings, bias = {"scale": width**-0.5, "causal": trial % 4 == 1}, NO_BIAS
        if trial % 2 == 0:
            bias = np.where(rng.random(shapes[1]) < 0.3, rng.choice([LOWEST, -np.inf]), rng.normal(size=shapes[1]))
            settings |= {"fill": rng.choice([-np.inf, -3.0]), "nan_to_zero": True}
        inputs, threads = [*inputs, mask, bias.astype("float32")], int(rng.choice([1, 2, 3, 7, 16]))
        assert_close(fused(settings, inputs, dy, threads), expected(settings, inputs, dy))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("lengths", [[1], [2, 33, 130]], ids=["decoding", "blocks"])
def test_grouped_queries(lengths):
    rng = np.random.default_rng(5)
    for trial in range(30):
        (batch, shared, group), queries = rng.integers(1, 4, 3), rng.choice(lengths)
        keys, (width, value_width) = rng.choice([1, 7, 32, 33, 211, 700]), rng.choice([3, 16, 20, 64, 67, 128], 2)
        q, k, v, dy = tensors(rng, batch, shared * group, queries, keys, width, value_width)
        filled = np.arange(keys) < rng.integers(0, keys + 1, (batch, 1, 1, 1))
        mask = [NO_MASK, filled, rng.random(keys) < 0.1][trial % 3]
        settings = {"scale": width**-0.5, "causal": queries > 1 and trial % 2 == 0}
        inputs, threads = [q, k[:, :, :shared], v[:, :, :shared], mask, NO_BIAS], int(rng.choice([1, 2, 3, 7]))
        assert_close(fused(settings, inputs, dy, threads), expected(settings, inputs, dy))


def test_one_long_head_is_split_among_threads_and_repeats_exactly():
    *inputs, dy = tensors(np.random.default_rng(1), 1, 1, 1030, 1030, 12, 9)
    settings, inputs = {"scale": 2.0, "causal": True}, [*inputs, NO_MASK, NO_BIAS]
    first, second = (fused(settings, inputs, dy, threads=5) for _ in range(2))
    assert_close(first, expected(settings, inputs, dy))
    assert all(map(np.array_equal, first, second))


def test_many_heads_give_the_same_bits_whichever_thread_takes_them():
    *inputs, dy = tensors(np.random.default_rng(3), 5, 5, 110, 100, 16, 24)
    settings, inputs = {"scale": 0.25, "causal": True}, [*inputs, NO_MASK, NO_BIAS]
    first, second = (fused(settings, inputs, dy, threads) for threads in (1, 3))
    assert_close(first, expected(settings, inputs, dy))
    assert all(map(np.array_equal, first, second))


@pytest.mark.parametrize("nan_to_zero", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_reach_the_same_results(bad, nan_to_zero):
    rng = np.random.default_rng(2)
    for spoiled in ([0], [1], [2], [4], [0, 1, 2]):
        *inputs, dy = tensors(rng, 2, 2, 9, 110, 4, 3)
        inputs += [rng.random((2, 1, 9, 110)) < 0.8, np.zeros((1, 2, 9, 110), "float32")]
        for index in spoiled:
            inputs[index][0, 1, 1] = bad
        settings = {"scale": 0.5, "fill": -np.inf, "nan_to_zero": nan_to_zero}
        actual, wanted = fused(settings, inputs, dy)[0], expected(settings, inputs, dy)[0]
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5)


def hiding(rng, visible, level):
    """Settings, a mask and a bias that give what is not visible this score, in one of the ways that exporters do."""
    if rng.random() < 0.5:
        return {"fill": level}, visible, NO_BIAS
    return {}, NO_MASK, np.where(visible, rng.normal(size=visible.shape), level).astype("float32")


@pytest.mark.usefixtures("every_width")
def test_masks_that_hide_the_last_keys():
    rng = np.random.default_rng(4)
    for trial in range(60):
        batch, heads = rng.integers(1, 4, 2)
        queries, keys = rng.choice([1, 7, 33, 64, 130, 211], 2)
        *inputs, dy = tensors(rng, batch, heads, queries, keys, *rng.choice([3, 16, 20], 2))
        lengths = rng.integers(1, keys + 1, np.where(rng.random(4) < 0.6, (batch, heads, 1, 1), 1))
        visible = np.arange(keys) < lengths
        if trial % 2:
            visible = visible & np.tri(queries, keys, rng.choice([0, 5]), bool)
        if trial % 3 == 0:  # one query of a block sees further than its last
            visible[tuple(rng.integers(visible.shape))] = True
        settings, *overlays = hiding(rng, visible, rng.choice([-np.inf, LOWEST, -1e4]))
        settings |= {"scale": 0.3, "causal": trial % 5 == 0 and not settings}
        inputs += overlays
        assert_close(fused(settings, inputs, dy, int(rng.choice([1, 2, 7]))), expected(settings, inputs, dy))


@pytest.mark.parametrize("level", [-np.inf, LOWEST])
def test_a_query_that_sees_nothing_still_weighs_every_key(level):
    *inputs, dy = tensors(np.random.default_rng(5), 2, 2, 40, 200, 8, 8)
    lengths = np.full((2, 1, 40, 1), 20)
    lengths[0, 0, 3] = lengths[1] = 0
    settings, inputs = {"scale": 0.3, "fill": level, "nan_to_zero": True}, [*inputs, np.arange(200) < lengths, NO_BIAS]
    assert_close(fused(settings, inputs, dy), expected(settings, inputs, dy))


def test_a_huge_score_outweighs_a_finite_bias():
    q, k, v, dy = tensors(np.random.default_rng(6), 1, 2, 40, 200, 8, 8)
    q[0, 5, 1, 0], k[0, :, 1, 0], k[0, 150, 1, 0] = 1000, 0, 11
    settings, inputs = {"scale": 1.0}, [q, k, v, NO_MASK, np.float32(np.arange(200) >= 20) * np.float32(-1e4)]
    actual = fused(settings, inputs, dy)
    np.testing.assert_allclose(actual[0][0, 5, 1], v[0, 150, 1], rtol=1e-6)
    assert_close(actual[3:], expected(settings, inputs, dy)[3:])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "dy", "bias"])
def test_nan_and_infinity_get_through_a_bias_that_hides_them(spoiled, bad):
    q, k, v, dy = tensors(np.random.default_rng(7), 1, 2, 130, 200, 8, 8)
    bias = np.triu(np.full((1, 1, 130, 200), -np.inf, "float32"), 1)
    places = {"q": q[0, 3, 1], "k": k[0, 190, 1], "v": v[0, 190, 1], "dy": dy[0, 3, 1], "bias": bias[0, 0, 3, 190:]}
    places[spoiled][0] = bad
    inputs = [q, k, v, NO_MASK, bias]
    actual, wanted = fused({"scale": 0.3}, inputs, dy), expected({"scale": 0.3}, inputs, dy)
    assert not np.isfinite(wanted[2][0, 190, 1]).all()
    for index in (0, 2):  # the result, and the gradient for the keys
        np.testing.assert_array_equal(np.isfinite(actual[index]), np.isfinite(wanted[index]))
