import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fei
from fei import sym
from fei.errors import BadArgument, BadInitValue, BadInput, NoGradient, ShapeNotAgree, UnknownShape

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


def dense(**options):
    return fei.bind(sym.fully_connected(sym.variable("x"), 2, name="fc"), data={"x": (None, 3)}, **options)


def normalized():
    features = sym.batch_norm(sym.fully_connected(sym.variable("x"), 2, name="fc"), name="bn")
    return sym.fully_connected(features, 1, name="head")


def of_kind(executor, kind):
    return {name for name, param in executor.parameters.items() if param.kind == kind}


def test_forward_and_backward_at_any_shape(path):
    executor = dense(input_grads=["x"], initializers={"fc.bias": [1, 2]})
    w = executor.parameters["fc.weight"].value
    for x in (X, X[:1], X[:4].reshape(2, 2, 3), X):
        y = executor.forward({"x": x})["fc"]
        assert_allclose(y, x @ w.T + [1, 2], atol=1e-5)
        found, rows = executor.backward({"fc": y}), y.reshape(-1, 2)
        assert found.keys() == {"x", "fc.weight", "fc.bias"}
        for name, expected in {"x": y @ w, "fc.weight": rows.T @ x.reshape(-1, 3), "fc.bias": rows.sum(0)}.items():
            assert_allclose(found[name], expected, atol=1e-5)
            assert_array_equal(executor.parameters[name].grad, found[name])
    with pytest.raises(ShapeNotAgree, match=r"fc.*\(5, 4\).*\(2, 3\)"):
        executor.forward({"x": np.ones((5, 4))})
    assert_array_equal(executor.parameters["fc.weight"].value, w)


def test_heads():
    w = sym.variable("w", init=3.0)
    executor = fei.bind({"square": w * w, "line": 2 * w, "many": w * np.ones(2)})
    executor.forward()
    assert executor.backward()["w"] == 8
    assert executor.backward({"line": 5})["w"] == 10
    assert executor.backward({"many": [1, 2], "square": 1})["w"] == 9
    assert executor.backward({})["w"] == 0
    with pytest.raises(ShapeNotAgree, match=r"many.*\(2,\).*\(3,\)"):
        executor.backward({"many": [1, 2, 3]})


def test_the_caller_owns_every_array():
    executor, x = dense(), X.copy()
    first = executor.forward({"x": x})["fc"]
    kept = first.copy()
    x[:] = 0
    executor.parameters["fc.weight"].value[:] = 0
    assert_allclose(executor.backward({"fc": np.ones((5, 2))})["fc.weight"][0], X.sum(0), atol=1e-5)
    executor.forward({"x": x})
    assert_array_equal(first, kept)
    assert_array_equal(executor.forward({"x": X})["fc"], kept)


def test_running_statistics_move_once_and_only_in_training(path):
    executor = fei.bind(sym.batch_norm(sym.variable("x"), name="bn"), data={"x": (5, 3)})
    assert_allclose(executor.forward(X)["bn"], X / np.sqrt(1 + 1e-5), atol=1e-6)
    assert_allclose(executor.forward(X, train=True)["bn"], (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), atol=1e-5)
    executor.backward({"bn": X})
    assert_allclose(executor.parameters["bn.running_mean"].value, 0.1 * X.mean(0), atol=1e-6)
    assert_allclose(executor.parameters["bn.running_var"].value, 0.9 + 0.1 * X.var(0), atol=1e-6)


def test_backward_repeats_the_dropout_mask(path):
    ones = np.ones((8, 32))
    executor = fei.bind({"y": sym.dropout(sym.variable("x"), 0.5)}, data={"x": ones.shape}, input_grads="x")
    first, second = (executor.forward(ones, train=True)["y"] for _ in range(2))
    assert set(np.unique(first)) == {0, 2}
    assert (first != second).any()
    assert_array_equal(executor.backward({"y": ones})["x"], second)
    assert_array_equal(executor.forward(ones)["y"], ones)


def test_kinds():
    y = normalized() * sym.variable("scale", init=2.0, trainable=False)
    executor = fei.bind(y, data={"x": (5, 3)})
    assert of_kind(executor, "placeholder") == {"x"}
    assert of_kind(executor, "fixed") == {"scale"}
    assert of_kind(executor, "auxiliary") == {"bn.running_mean", "bn.running_var"}
    assert len(of_kind(executor, "gradient")) == 6
    assert all(param.grad is None for param in fei.bind(y, data={"x": (5, 3)}, trainable=False).parameters.values())


def test_fixed_takes_names_globs_and_symbols():
    y = normalized()
    for fixed, expected in [
        ("fc.bias", {"fc.bias"}),
        (["*.weight"], {"fc.weight", "head.weight"}),
        ([y.get_internals()["bn"]], {"fc.weight", "fc.bias", "bn.gamma", "bn.beta"}),
    ]:
        assert of_kind(fei.bind(y, data={"x": (5, 3)}, fixed=fixed), "fixed") == expected


@pytest.mark.parametrize("option", ["fixed", "labels", "input_grads"])
def test_a_name_that_matches_nothing(option):
    with pytest.raises(BadArgument, match=f"'nothing' in {option}"):
        dense(**{option: ["nothing"]})


@pytest.mark.parametrize("options", [{"fixed": 3}, {"labels": 3}, {"params": [1]}, {"initializers": "xavier"}])
def test_an_argument_of_the_wrong_type(options):
    with pytest.raises(BadArgument, match=next(iter(options))):
        dense(**options)


def test_binding_errors():
    with pytest.raises(UnknownShape, match=r"fc\.weight"):
        fei.bind(normalized(), data={"x": (5, None)})
    with pytest.raises(ShapeNotAgree, match=r"fc\.weight \(3, 2\)"):
        dense(params={"fc.weight": np.ones((3, 2))})
    with pytest.raises(BadInitValue, match=r"(?s)fc\.bias.*test_executor\.py"):
        dense(params={"fc.bias": "zero"})


def test_backward_errors():
    executor = dense()
    with pytest.raises(BadInput, match="forward pass"):
        executor.backward()
    executor.forward(X)
    with pytest.raises(NoGradient, match="needs heads"):
        executor.backward()
