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


@pytest.mark.parametrize(
    ("override", "scored"),
    [
        ("train.epochs=2", "last.fei"),
        ("train.callbacks=[{early_stopping: {patience: 1, mode: max, restore_best: true}}]", "final.fei"),
        ("train.refit=true", "best.fei"),
    ],
)
def test_all_commands_give_the_same_held_out_scores(cli, flowers, override, scored):
    trained = cli("train", flowers / "flowers.yaml", override, "-o", "run").out
    heading, _, figures = cli("eval", "run").out.partition("\n")
    assert scored in heading and "Confusion matrix" in figures and figures in trained
    loss = json.loads(cli("eval", "run", "--json").out)["loss"]
    assert f" {loss:.4g} " in cli("compare", "run").out
    assert cli("report", "run").code == 0 and f">{loss:.6g}<" in Path("run/report.html").read_text("utf-8")


def test_a_failed_evaluation_does_not_fail_the_run(cli, flowers, monkeypatch):
    monkeypatch.setattr("fei.cli.evaluation.result.figures", lambda *_: 1 / 0)
    result = cli("train", flowers / "flowers.yaml", "train.epochs=1")
    assert result.code == 0 and "ZeroDivisionError" in result.err and "Next: fei predict" in result.out


def test_the_baseline_comes_from_the_training_data_if_it_is_there(cli, flowers):
    shutil.copy(flowers / "run/last.fei", "model.fei")
    Path("test.csv").write_text("species,soil,length\nrose,clay,0\nrose,sand,-1\nrose,sand,0\niris,clay,10\n")
    assert "rose, which is 75.0% of these rows" in cli("eval", "model.fei", "test.csv").out
    assert "of the training rows" in cli("eval", flowers / "run", "test.csv").out
