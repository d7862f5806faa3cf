from dataclasses import dataclass

import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BackendError, NoGradient
from fei.extend import Op, TensorType, function


@dataclass
class Point:
    x: float
    y: np.ndarray


def test_gradients_mirror_nested_arguments():
    def f(point, table, unused):
        return point.x * sym.sum(point.y**2) + table["a"][1] / table["b"][0]

    y = np.array([1.0, -2.0])
    value, (point, table, unused) = fei.value_and_grad(f)(Point(3.0, y), {"a": [7.0, 5.0], "b": (2.0,)}, np.ones(3))
    assert (value, point.x, table) == (17.5, 5, {"a": [0, 0.5], "b": (-1.25,)})
    np.testing.assert_array_equal(point.y, 6 * y)
    np.testing.assert_array_equal(unused, np.zeros(3))


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x[1], [0, 1, 0]),
        (lambda x: sym.sum(x.at[1].set(x[0] * 5) ** 2), [52, 0, 6]),
        (lambda x: sym.sum(sym.stack(sym.unstack(x)[::-1]) * np.arange(3)), [2, 1, 0]),
        (lambda x: sym.sum(sym.split(x, [1])[1]), [0, 1, 1]),
        (lambda x: sym.sum(sym.stop_gradient(x) * x), [1, 2, 3]),
        (lambda x: 4.0, [0, 0, 0]),
    ],
)
def test_parts_of_an_array(f, expected):
    np.testing.assert_array_equal(fei.value_and_grad(f)(np.array([1.0, 2.0, 3.0]))[1][0], expected)


def test_identity_and_equal_arguments():
    assert fei.value_and_grad(lambda x: x)(2.5) == (2.5, (1,))
    inner = fei.value_and_grad(lambda a, b: a * b * b)
    assert fei.evaluate(lambda x: inner(x, x)[1])(3.0) == (9, 18)


def test_fourth_derivative_in_float64():
    def fourth(x):
        y = sym.sin(x) * sym.exp(x)
        for _ in range(4):
            y = sym.grad(y, x)
        return y

    assert fei.evaluate(fourth)(0.7) == pytest.approx(-4 * np.sin(0.7) * np.exp(0.7), rel=1e-14)


def test_a_custom_rule_replaces_the_true_gradient_after_saving():
    rounded = sym.custom_gradient(lambda x: (sym.round(x), lambda head: head * 2))
    x = sym.variable("x")
    graph = sym.from_json(sym.sum(rounded(x) ** 2).to_json())
    executor = fei.bind(graph, data={"x": (2,)}, input_grads=["x"])
    assert executor.forward({"x": [0.8, 2.6]})["output"] == 10
    np.testing.assert_array_equal(executor.backward()["x"], [4, 12])


def test_a_gradient_penalty_trains(path):
    x = sym.variable("x")
    hidden = sym.avg_pool(sym.tanh(sym.group_norm(sym.convolution(x, 6, 3, pad=1), 2)), 2)
    score = sym.fully_connected(sym.flatten(sym.max_pool(hidden, 2)), 1)
    penalty = sym.mean((sym.norm(sym.flatten(sym.grad(score.sum(), x)), axis=1) - 3) ** 2)
    module = fei.Module(score, penalty, data={"x": (None, 2, 8, 8)})
    batch = {"x": np.random.default_rng(0).standard_normal((4, 2, 8, 8))}
    losses = [module.fit_and_eval(batch, fei.optim.Adam(0.01))["loss"] for _ in range(100)]
    assert losses[-1] < losses[0] / 20


class Opaque(Op, kind="test_opaque"):
    emits_float64 = False

    def infer(self, x):
        return TensorType(x.shape, x.dtype)

    def emit(self, onnx, x):
        return onnx.node("Softsign", x)


@function
def opaque(x, *, name=None):
    return Opaque()(x, name=name)


def test_a_registered_operator_runs_and_is_saved(path):
    graph = sym.from_json((opaque(sym.variable("x") * 3) + 1).to_json())
    np.testing.assert_allclose(fei.bind(graph, data={"x": (2,)}).forward({"x": [1, -1]})["output"], [1.75, 0.25])


@pytest.mark.parametrize(
    ("f", "dtype", "error", "message"),
    [
        (lambda x: opaque(x).sum(), "float32", NoGradient, "test_opaque has no gradient rule"),
        (lambda x: sym.argmax(x) * 1.0, "float32", NoGradient, "argmax"),
        (lambda x: x * 2, "float32", NoGradient, "not a scalar"),
        (lambda x: sym.stop_gradient(opaque(x)).sum(), "float64", BackendError, "test_opaque in float64"),
    ],
)
def test_no_silent_zero_or_lost_precision(f, dtype, error, message):
    with pytest.raises(error, match=message):
        fei.value_and_grad(f)(np.ones(3, dtype))


@pytest.mark.parametrize(
    "severed",
    [lambda x: sym.cast(x * 4, "int32") / 4, lambda x: sym.tanh(sym.argmax(x) + 1), lambda x: x.astype(int).T],
)
def test_losing_part_of_a_gradient_is_an_error(severed):
    x = np.array([0.3, 1.7], "float32")
    with pytest.raises(NoGradient, match="gives whole numbers"):
        fei.value_and_grad(lambda x: (x * x + severed(x)).sum())(x)
    _, (gradient,) = fei.value_and_grad(lambda x: (x * x + severed(sym.stop_gradient(x))).sum())(x)
    np.testing.assert_allclose(gradient, 2 * x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * (x > 1)).sum() / (x > 0).sum(), [0, 0.5]),
        (lambda x: x[sym.argmax(x)], [0, 1]),
        (lambda x: (x * sym.one_hot(sym.argmax(x), 2)).sum(), [0, 1]),
        (lambda x: (x - sym.floor(x).astype("int64")).sum(), [1, 1]),
        (lambda x: x.sum() * sym.constant([2, 3])[sym.argmax(x)], [3, 3]),
    ],
)
def test_masks_indices_and_floors_lose_nothing(function, expected):
    np.testing.assert_allclose(fei.value_and_grad(function)(np.array([0.3, 1.7], "float32"))[1][0], expected)
