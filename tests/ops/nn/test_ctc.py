import numpy as np
import onnxruntime
import pytest

import fei
from fei import sym
from fei.errors import BadInput, ShapeError
from tests.ops.rows.ctc import by_enumeration, decoded
from tests.ops.rows.losses import log_softmax
from tests.runtime.test_step_cache import compiled  # noqa: F401

NAMES = ("logits", "labels", "lengths", "label_lengths")
SHAPES = dict(zip(NAMES, [(None, None, None), (None, None), (None,), (None,)], strict=True))


def bound(blank=0):
    logits, *others = map(sym.variable, NAMES)
    loss = sym.ctc_loss(logits, *others, blank=blank)
    executor = fei.bind({"loss": loss, "grad": sym.grad(loss, logits)}, SHAPES)
    return lambda *arrays: tuple(executor.forward(dict(zip(NAMES, map(np.array, arrays), strict=True))).values())


def forward_backward(logits, label):
    """One row's loss and gradient for the blank 0, from the sums over the alignments' beginnings and ends."""

    def sums(scores, states):
        skips = np.r_[False, False, states[2:] != states[:-2]]
        rows = [np.where(np.arange(len(states)) < 2, scores[0, states], -np.inf)]
        for step in scores[1:]:
            old = np.r_[-np.inf, -np.inf, rows[-1]]
            rows.append(np.logaddexp.reduce([old[2:], old[1:-1], np.where(skips, old[:-2], -np.inf)]) + step[states])
        return np.array(rows)

    scores, states = log_softmax(logits.astype("f8")), np.r_[np.c_[label * 0, label].ravel(), 0]
    alpha, beta = sums(scores, states), sums(scores[::-1], states[::-1])[::-1, ::-1]
    total = np.logaddexp.reduce(alpha[-1, -2:])
    return -total, np.exp(scores) - np.exp(alpha + beta - scores[:, states] - total) @ np.eye(scores.shape[1])[states]


def test_long_rows_are_precise_in_float32(path):
    rng = np.random.default_rng(0)
    logits, labels = 3 * rng.standard_normal((2, 2000, 6), "f4"), rng.integers(1, 6, (2, 150))
    logits[1, :, 0] += 8  # as early in training, when the model says little but blanks
    loss, grad = bound()(logits, labels, [2000, 1500], [150, 140])
    first, second = forward_backward(logits[0], labels[0]), forward_backward(logits[1, :1500], labels[1, :140])
    assert loss == pytest.approx((first[0] + second[0]) / 2, rel=1e-5)
    np.testing.assert_allclose(2 * grad, [first[1], np.pad(second[1], [(0, 500), (0, 0)])], atol=1e-3)


def test_padding_and_masked_classes_hold_anything(path):
    logits, run = np.random.default_rng(0).standard_normal((2, 5, 4), "f4"), bound()
    logits[..., 3] = logits[0, 1, 0] = -np.inf
    expected = by_enumeration(logits, [[1, 2, 1], [2]], [5, 3], [3, 1], 0).mean()
    _, clean_grad = run(logits, [[1, 2, 1], [2, 1, 1]], [5, 3], [3, 1])
    logits[1, 3:] = [[np.nan], [np.inf]]
    loss, grad = run(logits, [[1, 2, 1], [2, -1, 2**40]], [5, 3], [3, 1])
    assert loss == pytest.approx(expected, rel=1e-5) and np.isfinite(grad).all() and not grad[1, 3:].any()
    np.testing.assert_array_equal(grad, clean_grad)
    assert run(logits, [[1, 3, 1], [2, 1, 1]], [5, 3], [3, 1])[0] == np.inf  # it needs the masked class
    assert np.isnan(run(logits, [[1, 2, 1], [2, 1, 1]], [5, 4], [3, 1])[0])


def test_bad_input_is_named(path):
    run, good = bound(), {"labels": [[1, 1], [2, 1]], "lengths": [3, 2], "label_lengths": [2, 2]}
    for change, message in [
        ({"labels": [[1, 4], [2, 1]]}, "label 4 is not a class id: the logits have the classes 0 to 3"),
        ({"labels": [[1, 1], [-1, 1]]}, "label -1 is not a class id"),
        ({"labels": [[1, 0], [2, 1]]}, "label 0 is the blank"),
        ({"lengths": [3, 6]}, "lengths holds 6, .* the 5 steps"),
        ({"lengths": [-1, 2]}, "lengths holds -1"),
        ({"label_lengths": [3, 2]}, "label_lengths holds 3, .* the 2 columns"),
        ({"lengths": [2, 2]}, "label needs 3 steps"),
    ]:
        with pytest.raises(BadInput, match=message):
            run(np.zeros((2, 5, 4), "f4"), *(good | change).values())
    with pytest.raises(ShapeError, match="blank is 4, but the logits have 4 classes"):
        bound(blank=4)(np.zeros((2, 5, 4), "f4"), *good.values())


def test_one_step_and_one_export_take_any_size(compiled, tmp_path):  # noqa: F811
    logits, labels, lengths, label_lengths = inputs = [*map(sym.variable, NAMES)]
    outputs = {"loss": sym.ctc_loss(*inputs), "read": sym.ctc_greedy_decode(logits, lengths)}
    shapes, rng = SHAPES | {"logits": (None, None, 7)}, np.random.default_rng(0)
    executor = fei.bind(outputs | {"grad": sym.grad(outputs["loss"], logits)}, shapes)
    fei.Module(outputs, data=shapes).export_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    for batch, time, width in (2, 9, 3), (5, 30, 8), (3, 70, 2):
        logits, labels = rng.standard_normal((batch, time, 7), "f4"), rng.integers(1, 7, (batch, width))
        lengths, label_lengths = rng.integers(2 * width, time + 1, batch), rng.integers(1, width + 1, batch)
        feed = dict(zip(NAMES, (logits, labels, lengths, label_lengths), strict=True))
        rows = [forward_backward(x[:n], label[:m])[0] for x, label, n, m in zip(*feed.values(), strict=True)]
        for loss, read, *_ in executor.forward(feed).values(), session.run(None, feed):
            assert loss == pytest.approx(np.mean(rows), rel=1e-5)
            np.testing.assert_array_equal(read, decoded(logits, lengths, 0))
    assert len(compiled) == 1


@pytest.mark.filterwarnings("error")
def test_replicas_and_uneven_batches_give_the_whole_mean(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(5, 4, 3)), rng.integers(1, 3, (5, 2)), [4, 3, 4, 1, 3], [2, 1, 0, 1, 2]
    batch, biases = dict(zip(NAMES, map(np.array, arrays), strict=True)), []
    logits = sym.variable("logits") + sym.variable("bias", shape=(3,), init=0)
    loss = sym.ctc_loss(logits, *map(sym.variable, NAMES[1:]))
    for context in ["cpu:0"], ["cpu:0", "cpu:1"]:
        module = fei.Module(logits, loss, data={"logits": (None, None, 3)}, labels=NAMES[1:], context=context)
        score = module.score(fei.data.ArrayDataset(batch, batch_size=3))["loss"]
        assert score == pytest.approx(by_enumeration(*arrays, 0).mean(), rel=1e-5)
        module.train_step(batch, fei.optim.SGD(1))
        biases.append(module.get_params()["bias"])
    assert abs(biases[0]).max() > 0.1
    np.testing.assert_allclose(*biases, atol=1e-6)
