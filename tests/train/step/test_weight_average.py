import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import optim, sym
from fei.callbacks import Callback, EarlyStopping
from fei.data import ArrayDataset
from fei.errors import BadArgument, Diverged
from tests.train.trainee import At, X, Y, build

DECAY = 0.8
VAL = ArrayDataset((X[:6], Y[:6]))


@pytest.fixture(autouse=True)
def plain(request, monkeypatch):
    if "path" not in request.fixturenames:
        monkeypatch.setenv("FEI_KERNELS", "0")


def adam(lr=0.1, decay=DECAY):
    return optim.Adam(lr, ema_decay=decay)


def fit(module, *callbacks, optimizer=None, epochs=3, **options):
    train, optimizer = ArrayDataset((X, Y), batch_size=4, shuffle=True), optimizer or adam()
    return module.fit_dataset(
        train, VAL, optimizer=optimizer, epochs=epochs, callbacks=callbacks, progress=False, **options
    )


class Record(Callback):
    def __init__(self):
        self.params = []

    def on_batch_end(self, run):
        if run.updates:
            self.params.append(run.module.get_params())


def assert_averages(module, recorded):
    weights = DECAY ** np.arange(len(recorded))[::-1]
    for name, actual in module.averaged().get_params().items():
        assert_allclose(actual, np.average([x[name] for x in recorded], 0, weights), atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("context", "accumulate"), [("cpu", 1), ("cpu", 3), (["cpu", "cpu"], 1)])
def test_weights_and_statistics_are_averaged_after_each_update_and_validated(path, context, accumulate):
    start = build()
    settings = {"data": {"x": (None, 3)}, "labels": ["label"], "context": context}
    module, record = fei.Module(start.outputs, start.loss, **settings), Record()
    history = fit(module, record, accumulate=accumulate)
    assert_averages(module, record.params)
    copy = fei.Module(start.outputs, start.loss, params=module.averaged().get_params(), **settings)
    assert history[-1]["val_loss"] == pytest.approx(copy.score(VAL)["loss"], rel=1e-5)
    assert history[-1]["val_loss"] != pytest.approx(module.score(VAL)["loss"], rel=1e-3)


def test_averaging_does_not_change_training():
    module, other = build(), build()
    fit(module), fit(other, optimizer=adam(decay=None))
    assert_equal(module.get_params(), other.get_params())


def test_a_failed_step_leaves_it_and_a_view_follows_training(path):
    module, recorded = build(), []
    module.train_step((X, Y), adam())
    view, recorded = module.averaged(), [module.get_params()]
    view.predict(X)
    with pytest.raises(Diverged):
        module.train_step((X * np.nan, Y), adam())
    module.forward_backward((X, Y))
    module.update(optim.SGD(0.5, ema_decay=DECAY), skip="head")  # the average outlives the optimizer's class
    assert_averages(module, [*recorded, module.get_params()])
    other = build()
    other.set_params(module.averaged().get_params())
    assert_allclose(view.predict(X), other.predict(X), rtol=1e-6)


def test_an_update_without_a_decay_ends_the_average():
    module = build()
    module.train_step((X, Y), adam())
    module.train_step((X, Y), adam(decay=None))
    with pytest.raises(BadArgument, match=r"no average .* ema_decay"):
        module.averaged()
    module.train_step((X, Y), adam())
    assert_averages(module, [module.get_params()])
    for decay in (1, -0.1, "0.9"):
        with pytest.raises(BadArgument, match="ema_decay"):
            adam(decay=decay)


def test_frozen_parameters_are_shared_and_float64_is_kept():
    y = sym.variable("a", init=np.ones(1), dtype="float64") * sym.variable("b", init=np.ones(1)) * sym.variable("x")
    module = fei.Module(y, sym.mean(y), data={"x": (None,)}, fixed="b")
    for _ in range(2):
        module.train_step({"x": [1.0]}, optim.SGD(0.1, ema_decay=0.3))
    module.set_params({"b": [2]})
    assert_allclose(module.averaged().predict([1.0]), 2 * (0.3 * 0.9 + 0.8) / 1.3, rtol=1e-14)


def test_a_run_resumes_exactly_and_exports_the_average(tmp_path):
    def interrupt(run):
        run.stop()

    whole, resumed = build(), build()
    history = fit(whole, accumulate=2)
    fit(build(), At(3, interrupt), run_dir=tmp_path, accumulate=2)
    assert fit(resumed, run_dir=tmp_path, resume=True, accumulate=2) == history
    loaded = fei.Module.load(tmp_path)
    assert_equal(loaded.get_params(), whole.get_params())
    assert_equal(loaded.averaged().get_params(), whole.averaged().get_params())
    loaded.averaged().export_onnx(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    assert_allclose(exported, whole.averaged().predict(X), atol=1e-5)


def test_restore_best_brings_back_the_average_that_was_scored(tmp_path):
    module, worst = build(), EarlyStopping("val_loss", mode="max", patience=2, restore_best=True)
    history = fit(module, worst, run_dir=tmp_path, epochs=9)
    best = max(epoch["val_loss"] for epoch in history)
    assert best != history[-1]["val_loss"]
    for each in (module, fei.Module.load(tmp_path)):
        assert each.averaged().score(VAL)["loss"] == best
