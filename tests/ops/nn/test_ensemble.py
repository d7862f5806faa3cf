import numpy as np
import pytest

import fei
from fei import sym


def test_training_uses_each_members_loss_and_scoring_that_of_their_mean(path):
    rng = np.random.default_rng(0)
    weight, x, y, counts = (rng.random(shape, "f") for shape in [(3, 2, 1), (5, 2), (5, 1), (5,)])
    mean = sym.ensemble_mean(sym.variable("x") @ sym.variable("w", init=weight))
    loss = sym.mean_squared_error(mean, sym.variable("y"), row_weights=sym.variable("counts"))
    module = fei.Module({"mean": mean}, loss, data={"x": (None, 2)}, labels=["y", "counts"])
    batch, errors, shares = {"x": x, "y": y, "counts": counts}, x @ weight - y, counts[:, None] / counts.sum()
    assert module.score([batch])["loss"] == pytest.approx((shares * errors.mean(0) ** 2).sum(), rel=1e-5)
    scores = module.train_step(batch, fei.optim.SGD(0))
    assert scores["loss"] == pytest.approx((shares * errors**2).sum() / 3, rel=1e-5)
    np.testing.assert_allclose(module.get_gradients()["w"], x.T @ (2 * shares * errors) / 3, rtol=1e-4, atol=1e-6)


def test_members_of_a_classifier_have_their_own_cross_entropy(path):
    logits, labels = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("f"), np.array([0, 2, 2, 1])
    mean = sym.ensemble_mean(sym.variable("w", init=logits) + sym.variable("x"))
    loss = sym.softmax_cross_entropy(mean, sym.variable("label"))
    module = fei.Module({"mean": mean}, loss, data={"x": (4, 3)}, labels=["label"])
    expected = (np.logaddexp.reduce(logits, 2) - logits[:, np.arange(4), labels]).mean()
    scores = module.train_step({"x": np.zeros((4, 3)), "label": labels}, fei.optim.SGD(0))
    assert scores["loss"] == pytest.approx(expected, rel=1e-5)
