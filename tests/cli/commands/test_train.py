import json
import shutil
from pathlib import Path

import pytest

from fei.config import Experiment


def history(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_resume_takes_this_configs_latest_run(cli, flowers):
    Path("runs/flowers-9").mkdir(parents=True)
    assert cli("train", flowers / "flowers.yaml", "train.epochs=2").code == 0
    for name in ("flowers.yaml", "flowers.csv"):  # another config of the same name
        shutil.copy(flowers / name, name)
    assert cli("train", "flowers.yaml", "train.epochs=1").code == 0
    assert "resuming in epoch 3" in cli("train", flowers / "flowers.yaml", "--resume").out
    assert history("runs/flowers-10") == history(flowers / "run")
    assert len(history("runs/flowers-11")) == 1


def test_an_earlier_run_is_kept(cli, flowers):
    Path("[bold]").mkdir()
    Path("[bold]/metrics.jsonl").write_text("earlier\n")
    result = cli("train", flowers / "flowers.yaml", "--out", "[bold]")
    assert result.code == 1
    assert "[bold] already holds a run" in result.err
    assert Path("[bold]/metrics.jsonl").read_text() == "earlier\n"


@pytest.mark.parametrize("stop, code", [(KeyboardInterrupt(), 130), (SystemExit(143), 143)])
def test_ctrl_c_and_sigterm_say_how_to_go_on(cli, flowers, monkeypatch, stop, code):
    def interrupted(*_, **__):
        raise stop

    monkeypatch.setattr(Experiment, "run", interrupted)
    result = cli("train", flowers / "flowers.yaml", "train.epochs=9", "--out", flowers / "run")
    assert result.code == code
    assert f"train.epochs=9 --out {flowers / 'run'} --resume" in result.err


def test_resuming_names_the_settings_that_change(cli, flowers):
    overrides = ["train.epochs=1", "train.optimizer.adam.ema_decay=0.9"]
    assert cli("train", flowers / "flowers.yaml", *overrides).code == 0
    assert "goes on with" not in cli("train", flowers / "flowers.yaml", *overrides, "--resume").err
    notes = " ".join(cli("train", flowers / "flowers.yaml", "--resume").err.split())
    assert "ema_decay: it was 0.9, and is now not set." in notes and "train.epochs: it was 1, and is now 4." in notes
