import json
from pathlib import Path

import pytest


def row(text, name):
    return next(line.split() for line in text.splitlines() if line.split()[:1] == [name])


def test_compare_lists_scores_and_differing_settings(cli, flowers):
    cli("train", flowers / "flowers.yaml", "train.optimizer.adam.lr=0.5", "train.epochs=2", "-o", "fast")
    out = cli("compare", flowers / "run", "fast").out
    scores = json.loads(cli("eval", "fast", "--json").out)
    assert [float(cell) for cell in row(out, "fast")[1:3]] == pytest.approx(list(scores.values()), rel=1e-3)
    assert row(out, "train.optimizer.adam.lr")[1:] == ["0.1", "0.5"] and row(out, "train.epochs")[1:] == ["4", "2"]
    assert "data" not in out.partition("train.optimizer")[2] and "model." not in out


def test_compare_says_when_the_scored_data_differs(cli, flowers):
    for name in ("flowers.csv", "flowers.yaml"):
        Path(name).write_bytes((flowers / name).read_bytes())
    cli("train", "flowers.yaml", "train.epochs=1", "-o", "first")
    cli("train", "flowers.yaml", "train.epochs=1", "train.seed=1", "-o", "reseeded")
    with Path("flowers.csv").open("a") as file:
        file.write("1,50,clay,rose\n" * 5)
    cli("train", "flowers.yaml", "train.epochs=1", "-o", "longer")
    assert "scored on different data, since they differ in train.seed" in cli("compare", "first", "reseeded").out
    assert "The table changed" in cli("compare", "first", "longer").out
    assert "different data" not in cli("compare", "first", "first/best.fei").out


def test_another_encoding_of_the_same_rows_is_not_different_data(cli, flowers):
    changes = ["data.train.csv.max_categories=1", "data.train.csv.merge_spellings=true", "train.epochs=1"]
    cli("train", flowers / "flowers.yaml", *changes, "-o", "encoded")
    out = cli("compare", flowers / "run", "encoded").out
    assert "max_categories" in out and "different data" not in out
