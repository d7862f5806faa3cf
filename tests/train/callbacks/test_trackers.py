"""Whatever a tracker stores is read back by the library that it is meant for."""

import json
import math
import os
import sys

import numpy as np
import pytest

import fei
from fei import sym
from fei.trackers import TRACKERS, JsonLines, MLflow, TensorBoard, Tracker


class Steps(fei.callbacks.Callback):
    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def on_batch_end(self, run):
        run.log("twice", 2 * run.step)
        if run.step == self.fail_at:
            raise RuntimeError("crash")


class Recorder(Tracker):
    def open(self, folder, memory):
        self.seen = getattr(self, "seen", [])

    def write(self, figures, step):
        self.seen += [(step, key) for key in figures]

    def close(self, outcome):
        self.outcome = outcome


def fit(callbacks, folder, epochs=3, **options):
    y = sym.fully_connected(sym.variable("x"), 1)
    module = fei.Module(y, sym.mean(y * y), data={"x": (None, 2)})
    data = fei.data.ArrayDataset({"x": np.ones((4, 2))}, batch_size=2)
    options |= {"callbacks": callbacks, "run_dir": folder, "progress": False}
    return module.fit_dataset(data, optimizer=fei.optim.SGD(0.1), epochs=epochs, **options)


def crash_and_resume(make, folder):
    with pytest.raises(RuntimeError, match="crash"):
        fit([make(), Steps(fail_at=3)], folder)
    history = fit([make(), Steps()], folder, resume=True)
    return [(2 * record["epoch"], pytest.approx(record["train_loss"])) for record in history]


TWICE = [(step, 2 * step) for step in range(1, 7)]


def test_json_lines(tmp_path):
    losses = crash_and_resume(JsonLines, tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "tracked.jsonl").read_text().splitlines()]
    for key, expected in {"twice": TWICE, "train_loss": losses}.items():
        assert [(line["step"], line["value"]) for line in lines if line["key"] == key] == expected


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    losses = crash_and_resume(TensorBoard, tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for key, expected in {"twice": TWICE, "train_loss": losses}.items():
        assert [(record.step, record.tensor_proto.float_val[0]) for record in events.Tensors(key)] == expected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Creating a store takes seconds, so the tests share one."""
    return tmp_path_factory.mktemp("a run é")


def client_of(folder):
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{folder}/mlflow.db")


def test_mlflow_continues_its_run(folder):
    losses = crash_and_resume(MLflow, folder)
    client = client_of(folder)
    (run,) = client.search_runs([client.get_experiment_by_name("fei").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", folder.name)
    for key, expected in {"twice": TWICE, "train_loss": losses}.items():
        assert (
            sorted({(record.step, record.value) for record in client.get_metric_history(run.info.run_id, key)})
            == expected
        )


def test_mlflow_takes_any_name(folder, tmp_path):
    names = [
        "top@5",
        "top#5",
        "top_5",
        "/a//b/",
        "../up",
        "..x",
        "a/./b",
        "",
        "long" * 99,
        "line\n",
        "😀",
        "ok/fc1.weight",
    ]
    tracker = MLflow(folder / "mlflow.db", experiment="names")
    with pytest.raises(ZeroDivisionError), fei.Session(tmp_path, trackers=tracker) as session:
        for number, name in enumerate(names):
            session.log(name, number)
        session.log("nan", math.nan)
        raise ZeroDivisionError
    run = client_of(folder).get_run(tracker.run_id)
    stored = dict(run.data.metrics)
    assert run.info.status == "FAILED" and math.isnan(stored.pop("nan"))
    assert sorted(stored.values()) == list(range(len(names)))
    assert (stored["top_5"], stored["ok/fc1.weight"]) == (2, 11)


def test_scalars_from_every_hook_arrive():
    class Edges(fei.callbacks.Callback):
        def on_start(self, run):
            run.log("first", 0)

        def on_end(self, run):
            run.log("last", 0)

    tracker = Recorder()
    try:
        raise KeyError("an earlier error is not the run's")
    except KeyError:
        fit([tracker, Edges(), fei.callbacks.LearningRate()], None, epochs=1)
    assert tracker.seen == [(0, "first"), (2, "epoch"), (2, "train_loss"), (2, "lr"), (2, "last")]
    assert tracker.outcome == "finished"
    with pytest.raises(RuntimeError):
        fit([tracker, Steps(fail_at=1)], None)
    assert tracker.outcome == "failed"


@pytest.mark.parametrize(
    ("name", "library"), [("tensorboard", "tensorboardX"), ("mlflow", "mlflow"), ("mlflow", "alembic")]
)
def test_a_missing_library_names_its_extra(name, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(fei.FeiError, match=rf"fei\[{name}\]"):
        TRACKERS.build(name, {})


def test_a_tracker_needs_a_local_place(tmp_path):
    with pytest.raises(fei.FeiError, match="run_dir"):
        fit(["json_lines"], None)
    with pytest.raises(fei.FeiError, match="local SQLite file"):
        MLflow("sqlite:///mlflow.db")
    (tmp_path / "file").touch()
    with pytest.raises(fei.errors.CannotWrite):
        fit([TensorBoard(tmp_path / "file")], None)
