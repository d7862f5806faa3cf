"""What a run writes after each epoch must not grow with its history."""

import itertools
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import fei
from fei import sym
from fei.formats import checkpoint
from fei.train.run.history import RECENT_EPOCHS, plotting

EPOCHS = RECENT_EPOCHS + 30


class Crash(fei.callbacks.Callback):
    def on_epoch_start(self, run):
        if run.epoch == EPOCHS - 5:
            raise MemoryError


def train(folder, *callbacks):
    y = sym.fully_connected(sym.variable("x"), 1, name="fc")
    module = fei.Module(y, sym.mean(y * y), data={"x": (None, 2)}, seed=0)
    options = {"optimizer": fei.optim.SGD(1e-3), "epochs": EPOCHS, "progress": False, "callbacks": callbacks}
    return module.fit_dataset([{"x": np.ones((3, 2))}], run_dir=folder, resume=True, **options)


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    with pytest.raises(MemoryError):
        train(folder, Crash())
    return folder


def test_a_long_run_resumes_with_its_whole_history(crashed, tmp_path):
    assert len(checkpoint.read(crashed).document["run"]["history"]) == RECENT_EPOCHS
    folder = shutil.copytree(crashed, tmp_path / "run")
    expected = train(tmp_path / "unbroken")
    assert train(folder) == fei.History.read(folder) == expected
    assert checkpoint.read(folder).document["run"]["history"] == expected


def test_scores_lost_with_metrics_jsonl_are_named(crashed, tmp_path):
    shutil.copy(crashed / "last.fei", tmp_path)
    with pytest.warns(UserWarning, match="lacks this run's first 24 epochs"):
        history = train(tmp_path)
    assert [record["epoch"] for record in history] == list(range(1, EPOCHS + 1))
    assert history[23] == {"epoch": 24} and history[24] == fei.History.read(crashed)[24]


def test_the_last_plot_shows_every_epoch(crashed):
    line = ElementTree.parse(crashed / "curves.svg").find(".//{*}polyline")
    assert len(line.get("points").split()) == EPOCHS - 6


def test_the_points_plotted_are_linear_in_the_epochs(monkeypatch, tmp_path):
    history, plotted, ticks = fei.History(), [], itertools.count()
    monkeypatch.setattr("fei.train.run.history.time", SimpleNamespace(monotonic=lambda: next(ticks) / 1000))
    monkeypatch.setattr(fei.History, "plot", lambda self, path: plotted.append(len(self)))
    with plotting(history, tmp_path) as plot:
        for epoch in range(1, 20_001):
            history.append({"epoch": epoch})
            plot()
    assert plotted[-1] == 20_000 and sum(plotted) < 10 * 20_000
