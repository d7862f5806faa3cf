import json
import shutil
from pathlib import Path

import pytest


def test_eval_repeats_the_scores_of_training(cli, flowers):
    epochs = [json.loads(line) for line in (flowers / "run/metrics.jsonl").read_text().splitlines()]
    for flags, epoch in [([], epochs[-1]), (["--best"], min(epochs, key=lambda scores: scores["val_loss"]))]:
        actual = json.loads(cli("eval", flowers / "run", "--json", *flags).out)
        assert actual == pytest.approx({"loss": epoch["val_loss"], "accuracy": epoch["val_accuracy"]})


def test_a_lone_checkpoint_is_scored_on_a_file(cli, flowers):
    shutil.copy(flowers / "run/last.fei", "model.fei")
    assert "Add a labelled FILE" in cli("eval", "model.fei").err
    Path("test.csv").write_text("species,soil,length\nrose,clay,0\nrose,sand,-1\nrose,sand,0\nrose,clay,21\n")
    assert json.loads(cli("eval", "model.fei", "test.csv", "--json").out)["accuracy"] == 0.75
    Path("test.csv").write_text("soil,length\nclay,0\n")
    assert "no column 'species'" in cli("eval", "model.fei", "test.csv").err
