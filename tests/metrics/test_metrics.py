import functools

import numpy as np
import pytest

import fei
from fei import sym
from fei.data import ArrayDataset
from fei.errors import BadArgument, BadInput, ShapeError
from fei.metrics import AUC, F1, MAE, MSE, RMSE, Accuracy, CrossEntropy, Custom, Mean, Norm, Perplexity, TopK
from fei.train.fit_loop import train_on

RNG = np.random.default_rng(0)
X = RNG.integers(-4, 5, (24, 4))[RNG.integers(0, 24, 24)] / 2  # with ties within rows and between them
IDS, BITS = RNG.integers(0, 4, 24), RNG.integers(0, 2, (24, 4))
P = np.exp(X) / np.exp(X).sum(1, keepdims=True)


def model(loss=None, output=lambda x: x, width=(4,), labels=("y",)):
    """A module whose predictions are its input."""
    x = sym.variable("x") * sym.variable("w", shape=(), init=[1])
    loss = (loss or sym.softmax_cross_entropy)(x, *map(sym.variable, labels))
    return fei.Module(output(x), loss, data={"x": (None, *width)}, labels=labels)


plain = functools.cache(model)


def scores(module, metrics, size=24, **arrays):
    result = module.score(ArrayDataset(arrays, batch_size=size), metrics)
    return {name: value for name, value in result.items() if name != "loss"}


def f1(predicted, actual):
    return 2 * (predicted & actual).sum() / (predicted.sum() + actual.sum())


def auc(values, actual):
    return np.mean((np.sign(values[actual == 1][:, None] - values[actual == 0]) + 1) / 2)


@pytest.mark.parametrize("size", [1, 9])
@pytest.mark.parametrize("labels", [IDS, IDS[:, None] * 1.0, np.eye(4)[IDS]], ids=["ids", "column", "one_hot"])
@pytest.mark.parametrize("output", [sym.identity, sym.softmax, sym.log_softmax])
def test_multiclass(size, labels, output):
    predicted, entropy = X.argmax(1), -np.log(P[range(24), IDS]).mean()
    metrics = ["accuracy", TopK(2), CrossEntropy(), Perplexity(), F1(), F1("micro", name="micro"), AUC()]
    assert scores(plain(output=output), metrics, size, x=X, y=labels) == pytest.approx(
        {
            "accuracy": np.mean(predicted == IDS),
            "top_2_accuracy": (np.argsort(-X, kind="stable")[:, :2] == IDS[:, None]).any(1).mean(),
            "cross_entropy": entropy,
            "perplexity": np.exp(entropy),
            "f1": np.mean([f1(predicted == c, c == IDS) for c in range(4)]),
            "micro": np.mean(predicted == IDS),
            "auc": np.mean([auc(P[:, c].round(9), c == IDS) for c in range(4)]),
        },
        rel=1e-6,
    )


@pytest.mark.parametrize("output", [sym.identity, sym.sigmoid])
@pytest.mark.parametrize(("x", "y"), [(X[:, 0], BITS[:, :1]), (X[:, :1], BITS[:, 0]), (X, BITS)])
def test_binary_and_multilabel(output, x, y):
    module = model(sym.sigmoid_cross_entropy, output, x.shape[1:])
    a, b = x.reshape(24, -1), y.reshape(24, -1) == 1
    columns = [(a[:, c] > 0, b[:, c]) for c in range(4)] if a.size > 24 else [(a > 0, b), (a <= 0, ~b)]
    metrics = [Accuracy(), F1(), F1("macro", name="macro"), CrossEntropy(), AUC()]
    assert scores(module, metrics, 23, x=x, y=y) == pytest.approx(
        {
            "accuracy": np.mean((a > 0) == b),
            "f1": f1(a > 0, b),
            "macro": np.mean([f1(*column) for column in columns]),
            "cross_entropy": np.log1p(np.exp(np.where(b, -a, a))).mean(),
            "auc": np.mean([auc(*column) for column in zip(a.T, b.T, strict=True)]),
        }
    )


def test_regression_statistics_and_custom():
    x, y = X[:, :1], X[:, 1]
    error = x[:, 0] - y
    median = Custom(lambda p, y: np.median(p - y), name="median")
    metrics = [MAE(), MSE(), RMSE(), Mean(), Norm(), median, Custom(lambda p, y: (p * y).mean(), per_batch=True)]
    assert scores(plain(sym.mean_squared_error, width=(1,)), metrics, 23, x=x, y=y) == pytest.approx(
        {
            "mae": abs(error).mean(),
            "mse": (error**2).mean(),
            "rmse": (error**2).mean() ** 0.5,
            "mean": x.mean(),
            "norm": abs(x).mean(),
            "median": np.median(error),
            "custom": (x[:, 0] * y).mean(),
        }
    )


def test_outputs_without_a_loss_or_labels():
    x = sym.variable("x")
    module = fei.Module({"all": x * 1, "term": (x * x).mean()}, data={"x": (None, 4)})
    assert scores(module, [Mean(), Norm(output="all")], 9, x=X) == pytest.approx(
        {"all_mean": X.mean(), "term_mean": (X * X).mean(), "all_norm": np.linalg.norm(X, axis=1).mean()}
    )


def ignoring(x, y):
    return sym.softmax_cross_entropy(x, y, ignore_label=0)


@pytest.mark.parametrize(
    ("loss", "x", "y"),
    [
        (ignoring, X.reshape(6, 4, 4), IDS.reshape(6, 4)),
        (lambda x, y: ignoring(x.reshape(-1, 4), y.reshape(-1)), X.reshape(6, 4, 4), IDS.reshape(6, 4)),
        (lambda x, y: ignoring(x.transpose(0, 2, 1), y), X.reshape(6, 4, 4).transpose(0, 2, 1), IDS.reshape(6, 4)),
        (lambda x, y: ignoring(x, y - 1), X, IDS + 1),
        (lambda x, y: sym.softmax_cross_entropy(x, y, row_weights=(y >= 0) * 2.0), X, np.where(IDS, IDS, -9)),
        (lambda x, y: sym.kl_divergence(x, sym.softmax(-x)) + ignoring(x, y), X, IDS),
    ],
    ids=["sequences", "flattened", "channels_first", "shifted", "masked", "distilled"],
)
def test_metrics_use_the_target_and_mask_of_the_loss(loss, x, y):
    result = scores(model(loss, width=x.shape[1:]), [Accuracy(), CrossEntropy()], 1, x=x, y=y)
    correct, nll = X.argmax(1) == IDS, -np.log(P[range(24), IDS])
    assert result == pytest.approx({"accuracy": correct[IDS > 0].mean(), "cross_entropy": nll[IDS > 0].mean()})


def test_single_elements_can_be_masked():
    keep = X != 1
    module = model(lambda x, y: sym.sigmoid_cross_entropy(x, y, row_weights=(y >= 0) * 1.0))
    columns = [(X[keep[:, c], c], BITS[keep[:, c], c] == 1) for c in range(4)]
    assert scores(module, [Accuracy(), F1("macro"), AUC()], 12, x=X, y=np.where(keep, BITS, -1)) == pytest.approx(
        {
            "accuracy": np.mean(((X > 0) == BITS)[keep]),
            "f1": np.mean([f1(x > 0, y) for x, y in columns]),
            "auc": np.mean([auc(x, y) for x, y in columns]),
        }
    )


def test_an_autoencoder_is_scored_against_its_input():
    module = model(lambda x: sym.mean_squared_error(x + 0, x * 3), labels=())
    with pytest.raises(BadArgument, match="no labels"):
        scores(module, MAE(), x=X)
    x = sym.variable("x")
    y = x * sym.variable("w", shape=(), init=[3])
    module = fei.Module(y, sym.mean_squared_error(y, x), data={"x": (None, 4)})
    assert module.train_step({"x": X}, fei.optim.SGD(), MAE())["mae"] == pytest.approx(2 * abs(X).mean())


def test_each_output_gets_the_metrics_that_apply_to_it():
    x = sym.variable("x")
    kind, size = x * sym.variable("w", shape=(), init=[1]), x.sum(1)
    loss = sym.softmax_cross_entropy(kind, sym.variable("a")) + sym.mean_squared_error(size, sym.variable("b"))
    module = fei.Module({"kind": kind, "size": size}, loss, data={"x": (None, 4)}, labels=["b", "a"])
    chosen = MAE(output=lambda batch, outputs: outputs["kind"][:, 0], label=lambda batch, outputs: -batch["b"])
    assert scores(module, ["accuracy", "mae", chosen], x=X, a=IDS, b=X[:, 1]) == pytest.approx(
        {
            "kind_accuracy": np.mean(X.argmax(1) == IDS),
            "size_mae": abs(X.sum(1) - X[:, 1]).mean(),
            "mae": abs(X[:, 0] + X[:, 1]).mean(),
        }
    )


def by_hand(x, y):
    return (x * x).mean() + y.astype("float32").mean()


def hand_written(x, y):
    shapes = {"x": (None, *x.shape[1:])}, {"y": (None, *y.shape[1:])}
    out = sym.variable("x") * sym.variable("w", shape=(), init=[1])
    return fei.Module(out, by_hand(out, sym.variable("y")), data=shapes[0], labels=shapes[1])


def test_a_hand_written_loss_is_logged_and_metrics_use_the_prediction():
    metrics = [Accuracy(ignore_label=1), CrossEntropy()]
    assert hand_written(X, IDS).train_step((X, IDS), fei.optim.SGD(), metrics) == pytest.approx(
        {
            "loss": (X * X).mean() + IDS.mean(),
            "accuracy": (X.argmax(1) == IDS)[IDS != 1].mean(),
            "cross_entropy": -np.log(P[range(24), IDS]).mean(),
        }
    )


@pytest.mark.parametrize(
    ("metric", "x", "y", "error", "message"),
    [
        (Accuracy(), X[:, :1], BITS[:, 0], BadArgument, "from_logits"),
        (CrossEntropy(), P, IDS, BadArgument, "from_logits"),
        (CrossEntropy(from_logits=False), X, IDS, BadInput, "expects probabilities"),
        (Accuracy(), X, BITS, BadInput, "multilabel=True"),
        (Accuracy(), X, IDS + 1, BadInput, "0 to 3, not 4"),
        (Accuracy(threshold=0), X[:, 0], BITS[:, 0] * 2 - 1, BadInput, "0 to 1, not -1"),
        (Accuracy(threshold=0), X, IDS, BadArgument, "not class ids"),
        (F1("binary"), X, IDS, BadArgument, "4 classes"),
        (MAE(), X, IDS, ShapeError, r"\(24, 4\) with the labels \(24,\)"),
    ],
)
def test_ambiguous_or_invalid_inputs_are_errors(metric, x, y, error, message):
    with pytest.raises(error, match=message):
        scores(hand_written(x, y), metric, x=x, y=y)


def test_explicit_settings_and_other_predictions():
    metrics = [Accuracy(threshold=1), F1(from_logits=True, multilabel=True)]
    assert scores(hand_written(X, BITS), metrics, x=X, y=BITS) == pytest.approx(
        {"accuracy": np.mean((X > 1) == BITS), "f1": f1(X > 0, BITS == 1)}
    )
    chosen = Accuracy(output=lambda batch, outputs: outputs["output"].argmax(1))
    assert scores(plain(ignoring), chosen, x=X, y=IDS) == {"accuracy": (X.argmax(1) == IDS)[IDS > 0].mean()}


def test_nan_predictions_give_nan():
    result = scores(plain(), [Accuracy(), TopK(2), F1(), AUC()], x=np.where(X == 1, np.nan, X), y=IDS)
    assert np.isnan(list(result.values())).all()


def test_totals_can_be_saved_and_combined():
    module, metrics = plain(), [Accuracy(), F1(), AUC(), Custom(lambda p, y: np.median(p[:, 0] * y))]
    combined, first, second, idle, resumed = (module.steps.scorer(metrics) for _ in range(5))

    def accumulate(scorer, rows):
        train_on(module, {"x": X[rows].astype("float32"), "y": IDS[rows]}, fei.optim.SGD(0), scorer)

    for rows, part in ((slice(12), first), (slice(12, 24), second)):
        accumulate(combined, rows)
        accumulate(part, rows)
    accumulate(resumed, slice(12, 24))
    resumed.restore(first.state())
    accumulate(resumed, slice(12, 24))
    first.add_totals(idle.state())
    idle.add_totals(first.state())
    idle.add_totals(second.state())
    assert combined.scores() == resumed.scores() == idle.scores()
    assert list(combined.running_scores()) == ["loss", "accuracy", "f1"]
    with pytest.raises(BadArgument, match=r"average=micro.*same metrics"):
        module.steps.scorer(F1()).restore(module.steps.scorer(F1("micro")).state())


@pytest.mark.parametrize("size", [5, 24])
def test_mcc_is_the_correlation_of_one_hot_labels_and_predictions(size):
    chosen, actual = (np.eye(4)[ids] - np.eye(4)[ids].mean(0) for ids in (X.argmax(1), IDS))
    expected = (chosen * actual).sum() / np.sqrt((chosen**2).sum() * (actual**2).sum())
    assert plain().score(ArrayDataset({"x": X, "y": IDS}, size), ["mcc"])["mcc"] == pytest.approx(expected)
    found = plain(sym.sigmoid_cross_entropy).score(ArrayDataset({"x": X, "y": BITS}, size), ["mcc"])
    assert found["mcc"] == pytest.approx(np.corrcoef(X.ravel() > 0, BITS.ravel())[0, 1])


@pytest.mark.parametrize("size", [5, 24])
def test_r2_averages_the_columns_and_survives_a_large_mean(size):
    x, y = X + 1e6, X + BITS + 1e6
    expected = np.mean([1 - BITS[:, i].sum() / ((y[:, i] - y[:, i].mean()) ** 2).sum() for i in range(4)])
    found = plain(sym.mean_squared_error).score(ArrayDataset({"x": x, "y": y}, size), ["r2"])
    assert found["r2"] == pytest.approx(expected)
