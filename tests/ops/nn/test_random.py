import math

import numpy as np
import pytest

import fei
from fei import sym


def draws(symbols, seed=0, trains=(False,)):
    executor = fei.bind(sym.group(symbols), data={}, seed=seed)
    return [executor.forward({}, train=train) for train in trains]


def test_samples_follow_their_distribution(path):
    count = 100_000
    (outputs,) = draws({"u": sym.uniform(count, -1, 3), "a": sym.normal(count, 2, 3), "b": sym.normal(count)})
    quantiles = (np.arange(count) + 0.5) / count
    normal_cdf = np.vectorize(lambda z: (1 + math.erf(z / math.sqrt(2))) / 2)
    # Kolmogorov's test, at a level of one in a thousand.
    for uniform in ((outputs["u"] + 1) / 4, normal_cdf((outputs["a"] - 2) / 3)):
        assert np.abs(np.sort(uniform) - quantiles).max() < 1.95 / math.sqrt(count)
    assert np.abs(np.corrcoef([*outputs.values(), np.roll(outputs["a"], 1)]) - np.eye(4)).max() < 0.015


@pytest.mark.parametrize("make", [sym.uniform, sym.normal])
def test_samples_change_at_each_run_and_depend_on_the_seed(make):
    noise, trains = {"z": make((4, 5))}, (False, False, True, True)
    first, again, other = ([run["z"].tobytes() for run in draws(noise, seed, trains)] for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 8


def test_gradients_use_the_same_samples_in_the_shape_of_the_batch(path):
    x = sym.variable("x")
    y = sym.normal((sym.size(x, 0), 3), std=x)
    executor = fei.bind(sym.group({"y": y, **sym.grad(y.sum(), {"g": x})}), data={"x": (2, 3)})
    outputs = executor.forward({"x": np.full((5, 3), 2)})
    np.testing.assert_allclose(outputs["y"], 2 * outputs["g"], rtol=1e-6)
    assert outputs["y"].shape == (5, 3)
    assert outputs["y"].all()


def test_normal_is_finite_at_both_ends_of_the_uniform_range(monkeypatch):
    monkeypatch.setattr("fei.ops.nn.random.hash_uniform", lambda *_: sym.constant([0, 1 - 2**-24], dtype="float32"))
    assert np.isfinite(draws({"z": sym.normal(2)})[0]["z"]).all()
