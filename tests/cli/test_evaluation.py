"""The figures of an evaluation, against answers worked out by hand."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.cli.evaluation.mistakes import worst_mistakes
from fei.cli.evaluation.result import Evaluation

PROBABILITIES = [
    [0.7, 0.2, 0.1],
    [0.5, 0.3, 0.2],
    [0.3, 0.6, 0.1],
    [0.2, 0.5, 0.3],
    [0.57, 0.33, 0.1],
    [0.4, 0.35, 0.25],
]
LABELS = [0, 0, 0, 1, 1, 2]


def evaluate(loss, outputs, labels, train, metrics=(), activation=lambda x: x, classes=None):
    """Evaluate a model whose output is its input."""
    outputs = np.array(outputs, np.float32)
    scores = sym.variable("data") * sym.variable("w", shape=(), init=1)
    shapes = {"data": {"data": (None, *outputs.shape[1:])}, "labels": ["label"]}
    module = fei.Module(activation(scores), loss(scores, sym.variable("label")), **shapes)
    module.preprocessing = classes and {"source": "arrays", "classes": classes}
    dataset = fei.data.ArrayDataset({"data": outputs, "label": labels}, batch_size=4)
    train = fei.data.ArrayDataset({"data": outputs[[0] * len(train)], "label": train})
    return Evaluation.run(module, dataset, "a test", metrics, train)


def mistakes(evaluation):
    return [(row.place, row.label, row.prediction) for row in worst_mistakes(evaluation, evaluation.predictions)]


@pytest.mark.parametrize("activation", [lambda x: x, sym.softmax, sym.log_softmax])
def test_classes(activation):
    logits = np.log(PROBABILITIES) + np.arange(6)[:, None]  # a row's offset must not change its rank
    result = evaluate(sym.softmax_cross_entropy, logits, LABELS, [1, 1, 0, 2], [fei.metrics.F1()], activation, [*"abc"])
    figures, loss = result.figures, -np.log([0.7, 0.5, 0.3, 0.5, 0.33, 0.25]).mean()
    assert figures.scores == {
        "loss": (pytest.approx(loss, rel=1e-5), None),
        "f1": pytest.approx(((4 / 7 + 1 / 2) / 3, 1 / 6)),
        "accuracy": pytest.approx((3 / 6, 2 / 6)),
        "cross_entropy": pytest.approx((loss, 10 / 6 * np.log(2)), rel=1e-5),
        "auc": pytest.approx(((6 / 9 + 5 / 8 + 4 / 5) / 3, 0.5)),
    }
    assert figures.baseline == "The baseline always answers b, which is 50.0% of the training rows."
    assert figures.tables[0].rows[1:] == [
        ["a", "3", "4", "0.500", "0.667", "0.667"],
        ["b", "2", "2", "0.500", "0.500", "0.625"],
        ["c", "1", "0", "-", "0.000", "0.800"],
    ]
    assert figures.matrix.rows[1:] == [["a", "2", "1", "0"], ["b", "1", "1", "0"], ["c", "1", "0", "0"]]
    assert figures.findings == ["The model never predicts c, which has 1 of 6 rows."]
    assert mistakes(result) == [("index 5", "c", "a (40%)"), ("index 2", "a", "b (60%)"), ("index 4", "b", "a (57%)")]


def test_rows_that_the_loss_ignores_are_left_out():
    def loss(scores, label):
        return sym.softmax_cross_entropy(scores, label, ignore_label=-1)

    result = evaluate(loss, np.log(PROBABILITIES), [-1, 0, -1, 1, 1, -1], [-1, -1, -1, 1, 1, 0])
    assert result.figures.scores["accuracy"] == pytest.approx((2 / 3, 2 / 3))
    assert mistakes(result) == [("index 4", "1", "0 (57%)")]


@pytest.mark.parametrize("activation", [lambda x: x, sym.sigmoid])
def test_one_logit_that_never_finds_the_rare_class(activation):
    logits, labels = [[-4], [-3], [-2], [-0.5], [-1]], [[0.0], [0.0], [0.0], [0.0], [1.0]]
    figures = evaluate(sym.sigmoid_cross_entropy, logits, labels, labels, (), activation, ["good", "bad"]).figures
    assert figures.scores["accuracy"] == (0.8, 0.8) and figures.scores["auc"] == (0.75, 0.5)
    assert figures.scores["cross_entropy"][0] == pytest.approx(figures.scores["loss"][0], rel=1e-5)
    assert "never predicts bad" in figures.findings[0] and "no better than the baseline" in figures.findings[1]


def test_several_labels():
    logits, labels = [[2, -1], [1, -2], [-1, -3], [3, -4]], [[1.0, 1], [0, 0], [0, 0], [1, 1]]
    result = evaluate(sym.sigmoid_cross_entropy, logits, labels, [[0.0, 1], [0, 1], [1, 0]], classes=["x", "y"])
    assert result.figures.scores["accuracy"] == (5 / 8, 4 / 8)
    assert result.figures.tables[0].rows[1:] == [
        ["x", "2", "3", "0.667", "1.000", "1.000"],
        ["y", "2", "0", "-", "0.000", "0.500"],
    ]
    assert mistakes(result)[0] == ("index 3", "x, y", "x")


def test_numbers():
    result = evaluate(sym.mean_squared_error, [[1], [3], [2], [4]], [[1.0], [2], [4], [9]], [[0.0], [4]])
    scores = result.figures.scores
    assert scores["rmse"] == pytest.approx((np.sqrt(30 / 4), np.sqrt(54 / 4))) and scores["mae"] == (2, 2.5)
    assert scores["r2"] == pytest.approx((1 - 30 / 38, 1 - 54 / 38))
    assert result.figures.tables[0].rows[1][2:] == ["1.5", "-1", "-0.85", "1", "4.55", "5"]
    assert not result.figures.findings and mistakes(result)[0] == ("index 3", "9", "4")
    worse = evaluate(sym.mean_squared_error, [[0], [9]], [[5.0], [5]], [[4.0]]).figures
    assert np.isnan(worse.scores["r2"][0]) and worse.findings == ["The model's RMSE is no better than the baseline's."]


def test_many_classes_give_a_bounded_text():
    labels = np.arange(300) % 100
    figures = evaluate(sym.softmax_cross_entropy, np.eye(100)[np.minimum(labels, 60)], labels, labels).figures
    assert figures.tables[0].rows[1][:3] == ["61", "3", "0"] and figures.matrix.rows[1] == ["61", "60", "3"]
    assert "and 31 more, which have 117 of 300 rows" in figures.findings[0] and str(figures).count("\n") < 50


def test_labels_that_are_not_plain_keep_their_scores():
    steps = evaluate(sym.softmax_cross_entropy, np.zeros((2, 4, 3)), np.zeros((2, 4), int), np.zeros((1, 4), int))
    scaled = evaluate(lambda x, label: sym.mean_squared_error(x, label / 10), [[1], [2]], [[10.0], [30]], [[5.0]])
    assert steps.predictions is None and steps.figures.scores == {"loss": (pytest.approx(np.log(3)), None)}
    assert scaled.predictions is None and scaled.figures.scores == {"loss": (pytest.approx(0.5), None)}
