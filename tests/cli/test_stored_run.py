"""stored_run is from version 0.1, and stored_runs from 0.2. Never write them again: they stand for users' own."""

import csv
import json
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


@pytest.mark.parametrize(
    ("job", "data"), [("table", "table.csv"), ("reviews", "reviews.csv"), ("photos", "photos"), ("chats", None)]
)
def test_a_stored_run_of_each_job_still_answers_scores_and_resumes(cli, job, data, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored_runs"), ".", dirs_exist_ok=True)
    expected, run = json.loads(Path(f"{job}.json").read_text("utf-8")), f"{job}-run"
    if data:
        for actual, row in zip(cli("predict", run, data).rows, expected["predictions"], strict=False):
            numbers = {key: pytest.approx(float(text), abs=1e-4) for key, text in row.items() if "probability" in key}
            assert actual["prediction"] == row["prediction"] and {key: float(actual[key]) for key in numbers} == numbers
    else:
        monkeypatch.setenv("FEI_BASE_MODEL", "llama")  # the adapter's base has moved
        assert cli("generate", run, "2+1", "--max-tokens", 6).out == expected["text"]
    scores = json.loads(cli("eval", run, data or "chats.jsonl", "--json").out)
    assert scores["loss"] == pytest.approx(expected["scores"]["loss"], rel=1e-4)
    assert cli("train", f"{job}.yaml", "train.epochs=3", "--out", run, "--resume").code == 0
    for actual, row in zip(fei.History.read(run), expected["resumed"], strict=True):
        assert actual == pytest.approx(row, rel=1e-3)
