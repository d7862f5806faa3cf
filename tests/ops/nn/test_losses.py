"""Losses at the edges: extreme logits, rows that do not count, and labels or weights that make no sense."""

import numpy as np
import pytest

import fei
from fei import sym

INF, NAN = np.inf, np.nan


def run(function, prediction, labels, **settings):
    """The loss, its count, its gradient, and the gradient of the sum of that."""
    data = {"x": np.array(prediction, "float32"), "y": np.array(labels)}
    x = sym.variable("x")
    loss = function(x, sym.variable("y"), **settings)
    first = sym.grad(loss, x)
    outputs = {"loss": loss, "count": loss.node.outputs[1], "first": first, "second": sym.grad(first.sum(), x)}
    return fei.bind(outputs, data={name: array.shape for name, array in data.items()}, threads=1).forward(data)


def check(outputs, **expected):
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (sym.softmax_cross_entropy, [[1.0], [0.0]]),
        (sym.softmax_cross_entropy, [[0, 1, 0], [1, 0, 0]]),
        (sym.kl_divergence, [[0, 1, 0], [1, 0, 0]]),
    ],
)
def test_extreme_logits(function, labels, path):
    outputs = run(function, [[1e4, -1e4, -INF], [1e4, -INF, 0]], labels)
    check(outputs, loss=1e4, count=2, first=[[0.5, -0.5, 0], [0, 0, 0]], second=0)


def test_sigmoid_at_zero_and_at_extremes(path):
    outputs = run(sym.sigmoid_cross_entropy, [[0], [0], [1e4], [-1e4], [-INF], [INF]], [0, 1, 0, 1, 0, 1])
    first, second = np.array([[0.5, -0.5, 1, -1, 0, 0], [0.25, 0.25, 0, 0, 0, 0]])[..., None] / 6
    check(outputs, loss=(2 * np.log(2) + 2e4) / 6, first=first, second=second)


@pytest.mark.parametrize(
    ("function", "labels", "settings"),
    [
        (sym.softmax_cross_entropy, [-1, -1], {"ignore_label": -1}),
        (sym.softmax_cross_entropy, [0, 0], {"class_weights": [0, 1], "smoothing": 0.1}),
        (sym.sigmoid_cross_entropy, [[NAN, 1], [-1, 0]], {"row_weights": [0, 0]}),
        (sym.huber_loss, [[NAN, 1], [INF, 0]], {"row_weights": [False, False]}),
    ],
)
def test_all_weights_zero(function, labels, settings, path):
    check(run(function, [[1, 2], [3, 5]], labels, **settings), loss=0, count=0, first=0, second=0)


def test_a_row_of_weight_zero_may_have_no_target(path):
    outputs = run(sym.mean_squared_error, [[1, 2], [3, 5]], [[NAN, NAN], [2, 2]], row_weights=[[0], [3]])
    check(outputs, loss=5, count=6, first=[[0, 0], [1, 3]])


@pytest.mark.parametrize(
    ("function", "labels", "settings", "message"),
    [
        (sym.softmax_cross_entropy, [0, 3], {"ignore_label": -1}, "label 3 is not a class id"),
        (sym.softmax_cross_entropy, [0, 1, 2], {}, r"need the shape \(2,\) for class ids"),
        (sym.softmax_cross_entropy, np.eye(2, 3), {"ignore_label": 0}, "needs class ids"),
        (sym.softmax_cross_entropy, [0, 1], {"class_weights": [1, 2]}, "each of the 3 classes"),
        (sym.softmax_cross_entropy, [0, 1], {"row_weights": [1, -2]}, "0 or more, not -2"),
        (sym.softmax_cross_entropy, [0, 1], {"row_weights": np.ones((2, 3))}, r"row_weights needs the shape \(2,\)"),
        (sym.sigmoid_cross_entropy, 2 * np.eye(2, 3), {}, "label 2.* is not a probability"),
        (sym.sigmoid_cross_entropy, np.eye(2, 3), {"positive_weight": [1, 2]}, "one for each class"),
        (sym.kl_divergence, -np.ones((2, 3)), {}, "not a probability"),
        (sym.mean_absolute_error, [1, 2, 3], {}, "the prediction's shape"),
        (sym.mean_squared_error, np.ones((2, 3)), {"row_weights": [1, 2, 3]}, "row_weights needs the shape"),
        (sym.huber_loss, np.ones((2, 3)), {"delta": 0}, "above 0"),
    ],
)
def test_bad_input(function, labels, settings, message, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    with pytest.raises(fei.FeiError, match=message):
        run(function, np.zeros((2, 3)), labels, **settings)


def test_one_logit_for_each_row_is_not_taken_for_one_distribution():
    with pytest.raises(fei.FeiError, match="use sigmoid_cross_entropy"):
        run(sym.softmax_cross_entropy, [0.5, -1, 2], [1, 0, 1])
