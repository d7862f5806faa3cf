"""stored_run holds a config and a run folder of version 0.1. Never write them again: they stand for users' own."""

import csv
import shutil
from pathlib import Path

import pytest

import fei


def test_a_stored_run_still_predicts_scores_and_resumes(cli):
    shutil.copytree(Path(__file__).with_name("stored_run"), ".", dirs_exist_ok=True)
    expected = list(csv.DictReader(Path("answers.csv").read_text("utf-8-sig").splitlines()))
    for actual, row in zip(cli("predict", "run", "table.csv").rows, expected, strict=True):
        assert actual["prediction"] == row["prediction"]
        assert float(actual["probability_big"]) == pytest.approx(float(row["probability_big"]), abs=1e-5)
    assert "0.75" in cli("eval", "run").out
    assert cli("train", "table.yaml", "train.epochs=4", "--out", "run", "--resume").code == 0
    for actual, row in zip(fei.History.read("run"), fei.History.read("resumed.jsonl"), strict=True):
        assert actual == pytest.approx(row, rel=1e-4)
