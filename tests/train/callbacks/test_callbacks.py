import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei.callbacks import Callback, Checkpoint, EarlyStopping, Monitor, ReduceOnPlateau, Throughput
from fei.errors import BadArgument, CheckpointError
from tests.train.trainee import At, X, Y, adam, build, fit, lines

ONE_BATCH = [(X[:4], Y[:4])]
pytestmark = pytest.mark.filterwarnings("ignore:resuming on a list")


@pytest.fixture(scope="module")
def compiled():
    return build()


@pytest.fixture
def module(compiled):
    """One module for the tests that do not depend on its values, which saves compiling."""
    compiled.updater.num_updates = 0
    return compiled


class Scripted(Callback):
    """Sets each epoch's validation loss."""

    def __init__(self, *losses):
        self.losses = losses

    def on_validation_end(self, run):
        run.scores["val_loss"] = np.float32(self.losses[run.epoch - 1])


def test_hooks_come_in_order(module):
    calls = []

    def recorder(order):
        def hook(name):
            return lambda self, run, *_: calls.append((name, order))

        hooks = {name: hook(name) for name in vars(Callback) if name.startswith("on_")}
        return type("Recorder", (Callback,), hooks | {"order": order})()

    fit(module, None, recorder(1), recorder(-1), train=ONE_BATCH, epochs=2)
    expected = []
    for name in ["start", *["epoch_start", "batch_start", "batch_end", "validation_end", "epoch_end"] * 2, "end"]:
        logs = [("on_log", -1), ("on_log", 1)] * (name == "batch_end")  # the rate, logged at order 0
        expected += [(f"on_{name}", -1), *logs, (f"on_{name}", 1)]
    assert calls == expected


def test_a_tracker_is_open_for_all_that_is_logged_even_after_an_error(module):
    seen = []

    class Tracker(Callback):
        order = 1

        def on_start(self, run):
            seen.append("open")

        def on_log(self, run, key, value):
            seen.append(key)

        def on_end(self, run):
            seen.append("closed")

    class Logger(Callback):
        def on_start(self, run):
            run.log("first", 1)

        def on_end(self, run):
            run.log("last", 2)

    with pytest.raises(ZeroDivisionError):
        fit(module, None, Tracker(), Logger(), At(1, lambda run: 1 / 0))
    assert seen == ["open", "first", "lr", "last", "closed"]


def test_the_best_epoch_is_kept_without_an_early_stop(module, tmp_path):
    losses = Scripted(9, 8, 7, 7, 8, 5, 6, 1, 2, 3)
    history = fit(module, tmp_path, losses, EarlyStopping(patience=5), train=ONE_BATCH, epochs=10)
    assert len(history) == 10 and lines(tmp_path / "metrics.jsonl") == history
    assert [fei.Module.load(tmp_path / name).num_updates for name in ("best.fei", "last.fei")] == [8, 10]


def test_keep_the_latest_few_of_every_n_steps(module, tmp_path):
    fit(module, tmp_path, Checkpoint(every=3, keep=3, best=False), epochs=3)
    steps = {path.name: fei.Module.load(path).num_updates for path in tmp_path.glob("*.fei")}
    assert steps == {"step-000000008.fei": 8, "step-000000009.fei": 9, "step-000000012.fei": 12, "last.fei": 12}


def test_patience_and_rate_carry_across_a_resume(tmp_path):
    def go(epochs):
        steering = Scripted(3, 2, 2, 4, 2, 2, 2, 0), EarlyStopping(patience=5), ReduceOnPlateau(patience=2, factor=0.5)
        return fit(build(), tmp_path, *steering, train=ONE_BATCH, epochs=epochs, resume=True)

    assert len(go(5)) == 5
    history = go(8)
    scales = [record["lr"] / adam().rate(step) for step, record in enumerate(history)]
    assert_allclose(scales, [1, 1, 1, 1, 0.5, 0.5, 0.25])
    assert go(8) == history, "a run that stopped early stays stopped"
    assert fei.Module.load(tmp_path / "best.fei").num_updates == 2


def test_the_rate_stops_at_its_floor_and_is_restored(module):
    sgd, callbacks = (
        fei.optim.SGD(0.1),
        [Scripted(1, 1, 1, 1), ReduceOnPlateau(patience=1, min_lr=0.005), "learning_rate"],
    )
    history = module.fit_dataset(ONE_BATCH, ONE_BATCH, optimizer=sgd, epochs=4, callbacks=callbacks, progress=False)
    assert_allclose([record["lr"] for record in history], [0.1, 0.1, 0.01, 0.005])
    module.train_step(ONE_BATCH[0], sgd)
    assert module.last_lr == 0.1


def test_monitor_changes_no_result(tmp_path):
    watched, plain = build(), build()
    before = watched.get_params()
    monitor = Monitor(activations="*", gradients="head", every=1)
    assert fit(watched, tmp_path, monitor, train=ONE_BATCH) == fit(plain, None, train=ONE_BATCH)
    assert_equal(watched.get_params(), plain.get_params())
    logged = {(record["step"], record["key"]): record["value"] for record in lines(tmp_path / "log.jsonl")}
    assert_allclose(logged[1, "activation/fc/std"], (X[:4] @ before["fc.weight"].T).std(), rtol=1e-5)
    assert_allclose(logged[1, "activation/head/std"], build().forward_backward(ONE_BATCH[0])["head"].std(), rtol=1e-5)
    assert logged[4, "gradient/head.weight/max"] == np.abs(plain.get_gradients()["head.weight"]).max()


def test_throughput_counts_rows(module, monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr("fei.train.callbacks.throughput.time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    assert [record["rows_per_second"] for record in fit(module, None, Throughput(), epochs=2)] == [4, 4]


def test_mistakes_are_named(module, tmp_path):
    with pytest.raises(BadArgument, match="Did you mean 'val_accuracy'"):
        fit(module, None, EarlyStopping("val_acuracy", mode="max"))
    with pytest.raises(BadArgument, match="mode="):
        EarlyStopping("val_spread")
    with pytest.raises(BadArgument, match="needs a run_dir"):
        fit(module, None, Checkpoint())
    keeper = At(module.num_updates + 1, lambda run: run.memory(keeper).update(seen={1, 2}))
    with pytest.raises(CheckpointError, match=r"JSON cannot hold \{1, 2\}"):
        fit(module, tmp_path, keeper)


def test_a_misspelt_monitor_does_not_cost_the_epoch(tmp_path):
    straight, resumed = build(), build()
    expected = fit(straight, None, epochs=2)
    with pytest.raises(BadArgument, match="val_los"):
        fit(build(), tmp_path, EarlyStopping(monitor="val_los", mode="min"), epochs=2)
    assert fei.Module.load(tmp_path).num_updates == straight.num_updates // 2
    assert fit(resumed, tmp_path, EarlyStopping(), epochs=2, resume=True) == expected
    assert_equal(resumed.get_params(), straight.get_params())
