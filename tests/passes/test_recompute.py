"""`sym.recompute` changes no number, and keeps only each region's input for the backward pass."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadArgument

RNG = np.random.default_rng(0)
BATCH = {"x": RNG.normal(size=(6, 8)).astype("float32"), "y": RNG.normal(size=(6, 8)).astype("float32")}


def unchanged(function):
    return function


def network(wrap):
    def inner(x):
        return sym.dropout(sym.tanh(sym.fully_connected(x, 8)), 0.3)

    def block(x, *, carry, scale):
        h = sym.batch_norm(wrap(inner)(x)) * scale
        return {"x": x + wrap(inner)(h) * outside, "carry": carry + sym.layer_norm(h)}

    x = carry = sym.variable("x")
    outside = sym.sigmoid(sym.fully_connected(x, 8))
    for _ in range(2):
        x, carry = wrap(block)(x, carry=carry, scale=0.5).values()
    return x + carry


def trained(output):
    loss = sym.mean_squared_error(output, sym.variable("y"))
    module = fei.Module(output, loss, data={"x": (None, 8)}, labels={"y": (None, 8)})
    for _ in range(2):
        module.train_step(BATCH, fei.optim.SGD(0.1))
    return module.get_params() | {f"gradient/{name}": value for name, value in module.get_gradients().items()}


def test_training_gives_the_same_numbers_also_after_saving_the_graph(path):
    expected = trained(network(unchanged))
    text = network(sym.recompute).to_json()
    assert "recompute_input" in text
    found = trained(sym.from_json(text))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


def test_second_derivatives_reach_the_input_and_a_value_inside_the_region(path):
    def second(x):
        inside = []

        def block(x):
            inside.append(sym.sin(x))
            return inside[0] ** 3

        y = sym.recompute(block)(x).sum()
        return [sym.grad(sym.grad(y, wrt).sum(), wrt) for wrt in (x, inside[0])][::-1]

    x = np.array([0.3, 1.1], "float32")
    by_sine, by_x = fei.evaluate(second)(x)
    np.testing.assert_allclose(by_sine, 6 * np.sin(x), rtol=1e-5)
    np.testing.assert_allclose(by_x, 6 * np.sin(x) * np.cos(x) ** 2 - 3 * np.sin(x) ** 3, rtol=1e-4)


def test_sizes_and_integers_pass_through():
    take = sym.recompute(lambda x, ids, rows: x[ids].reshape(rows, 1) ** 2)
    value, (gradient,) = fei.value_and_grad(lambda x: take(x, sym.constant([1, 1]), sym.size(x, 0)).sum())(np.ones(2))
    assert (value, gradient.tolist()) == (2, [0, 4])


def test_a_symbol_is_not_a_function():
    with pytest.raises(BadArgument, match="expected a function"):
        sym.recompute(sym.variable("x"))
