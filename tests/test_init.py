import numpy as np
import pytest

import fei
from fei import init, sym
from fei.errors import BadArgument, BadInitValue


def initialize(initializer, shape, name="w", seed=0):
    return fei.bind(sym.variable(name, shape=shape, init=initializer), seed=seed).parameters[name].value


@pytest.mark.parametrize(
    ("initializer", "mean", "variance", "is_uniform"),
    [
        (init.Uniform(0.3), 0, 0.03, True),
        (init.Normal(0.5, 2), 2, 0.25, False),
        (init.Xavier(), 0, 1 / 900, True),
        (init.Xavier("gaussian", "out", 2), 0, 4 / 1350, False),
        (init.He(), 0, 2 / 450, False),
    ],
)
def test_statistics(initializer, mean, variance, is_uniform):
    value = initialize(initializer, (150, 50, 3, 3))
    assert value.dtype == np.float32
    assert value.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert value.var() == pytest.approx(variance, rel=0.03)
    assert (np.abs(value - mean).max() < 1.74 * variance**0.5) == is_uniform
    np.testing.assert_array_equal(initialize(initializer.to_text(), value.shape), value)


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [
        (init.Zeros(), 0),
        (init.Ones, 1),
        ("ones", 1),
        ('["one", {}]', 1),
        (init.Constant(-2), -2),
        (0.25, 0.25),
        ("[1, 2, 3, 4]", [[1, 2], [3, 4]]),
        (np.array([[1, 2], [3, 4]]).T, [[1, 3], [2, 4]]),
        (lambda shape, rng: np.eye(*shape), np.eye(2)),
    ],
)
def test_values(initializer, expected):
    np.testing.assert_array_equal(initialize(initializer, (2, 2)), np.broadcast_to(expected, (2, 2)))


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (4, 2, 3)])
def test_orthogonal(shape):
    value = initialize(init.Orthogonal(2), shape).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(value, compute_uv=False), 2, rtol=1e-5)


@pytest.mark.parametrize("first", range(4))
def test_precedence(first):
    sources = [{"params": {"w": [[0]]}}, {}, {"initializers": {"w*": 2}}, {"default_initializer": 3}]
    w = sym.variable("w", init=1 if first <= 1 else None)
    y = sym.batch_norm(sym.fully_connected(sym.variable("x"), 1, weight=w, name="fc"), name="bn")
    options = {key: value for source in sources[first:] for key, value in source.items()}
    parameters = fei.bind(y, data={"x": (2, 1)}, **options).parameters
    expected = {"w": first, "fc.bias": 0, "bn.gamma": 1, "bn.beta": 0, "bn.running_mean": 0, "bn.running_var": 1}
    assert {name: parameters[name].value.item() for name in expected} == expected


def test_a_value_depends_only_on_seed_and_name():
    alone = initialize(init.Normal(), (8,))
    beside = sym.variable("v", shape=(8,), init=init.Normal()) + sym.variable("w", shape=(8,), init=init.Normal())
    np.testing.assert_array_equal(fei.bind(beside).parameters["w"].value, alone)
    assert (initialize(init.Normal(), (8,), name="v") != alone).all()
    assert (initialize(init.Normal(), (8,), seed=1) != alone).all()


@pytest.mark.parametrize("bad", ["xavir", "[1, 2", [1, 2, 3], '["normal", {"sgma": 1}]', np.nan, lambda: 0])
def test_a_bad_initializer_names_the_variable(bad):
    with pytest.raises(BadInitValue, match=r"(?s)cannot initialize w: .*test_init\.py"):
        initialize(bad, (2, 2))


@pytest.mark.parametrize("option", ["params", "initializers"])
def test_names_that_match_nothing(option):
    with pytest.raises(BadArgument, match="Did you mean 'weight'"):
        fei.bind(sym.variable("weight", shape=()), **{option: {"wieght": 1}})
