import json
from pathlib import Path

import numpy as np
import pytest

from fei.config.loader import read_file

ENCODING = {"scaling": "robust", "max_categories": 64, "missing": "indicate", "unknown": "warn"}


@pytest.fixture(autouse=True)
def with_kernels(in_empty_folder, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "1")  # the configs that init writes train long enough to repay compiling


def write_table(path, columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")


def source(path="t.yaml"):
    return read_file(Path(path)).plain()["data"]["train"]["csv"]


def scores(cli, config, *overrides):
    result = cli("train", config, *overrides, "--out", "run")
    assert result.code == 0, result.err
    return json.loads(cli("eval", "run", "--json").out)


def test_a_classifier_trains_as_it_stands_from_any_folder(cli, flowers):
    result = cli("init", flowers / "flowers.csv", "-o", "configs/f.yaml")
    assert "A guess" in result.out
    assert "'id' looks like an id" in result.out
    assert not Path(source("configs/f.yaml")["path"]).is_absolute()
    assert scores(cli, "configs/f.yaml")["accuracy"] == 1


@pytest.mark.parametrize("unit", [1e5, 1e-6])
def test_a_regression_learns_in_any_units(cli, unit):
    x = np.random.default_rng(0).normal(size=200)
    gappy = ["" if row % 9 == 0 else row % 4 for row in range(200)]
    write_table("t.csv", {"price": (x + 50) * unit, "x": x, "rooms": gappy, "owner": [f"P{row}" for row in range(200)]})
    assert cli("init", "t.csv", "--label", "Price").code == 0
    assert source() == {"path": "t.csv", "label": "price", "task": "regression", "ignore": ["owner"], **ENCODING}
    assert scores(cli, "t.yaml", "train.epochs=40")["rmse"] < 0.3 * unit


def test_a_spreadsheet_of_money_dates_and_spellings_trains_and_predicts(cli):
    def line(row):
        area, town = 20 + row, ["Köln", "Bonn", "KÖLN", "bonn "][row % 4]
        price = 1000 * area + 50_000 * (row % 2)
        return f"0{row % 3 + 1}.02.2024;{area},5%;{town};{price // 1000}.000,00 €\n"

    text = "Sales;;;\n\nsold;share;town;price\n" + "".join(map(line, range(100))) + "Total;;;1 €\n"
    Path("t.csv").write_text(text, encoding="cp1252")
    assert "day_first=True" in cli("init", "t.csv", "skip_last=1").err
    assert "'sold' holds dates" in cli("init", "t.csv", "skip_last=1", "day_first=true").out
    assert (source()["task"], source()["dates"], source()["merge_spellings"]) == ("regression", ["sold"], True)
    assert cli("train", "t.yaml", "train.epochs=40", "--out", "run").code == 0
    Path("new.csv").write_text("sold,share,town\n2024-02-02,70.5%,köln\n02.02.2024,70.5%,BONN\n", encoding="utf-8")
    predictions = [float(row["prediction"]) for row in cli("predict", "run", "new.csv").rows]
    assert predictions == pytest.approx([70_000, 120_000], rel=0.05)


def test_awkward_names_and_columns_give_a_valid_config(cli):
    rows = range(40)
    columns = {
        "a: #b": [f"name {row}" for row in rows],
        "\x1b[2J": [""] * 40,
        "shop_id": [row % 3 for row in rows],
        "beds": [["1", "2", "3+"][row % 3] for row in rows],
        "null": ["" if row == 7 else [3, 5][row % 2] for row in rows],
    }
    write_table("t.csv", columns)
    result = cli("init", "t.csv")
    assert "\x1b" not in result.out
    assert source() == {
        "path": "t.csv",
        "label": "null",
        "task": "classification",
        "ignore": ["a: #b", 1],
        "categorical": ["shop_id", "beds"],
        "drop_unlabelled": True,
        **ENCODING,
    }
    assert cli("check", "t.yaml").code == 0


def test_no_file_is_replaced_unasked(cli, flowers):
    Path("flowers.yaml").write_text("mine")
    assert "already exists" in cli("init", flowers / "flowers.csv").err
    assert Path("flowers.yaml").read_text() == "mine"
    assert cli("init", flowers / "flowers.csv", "--force").code == 0
    assert source("flowers.yaml")["label"] == "species"
    assert "would be lost" in cli("init", flowers / "flowers.csv", "-o", flowers / "flowers.csv", "--force").err


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("a,b\n1,x\n2,y\n", [], "5 or more"),
        ("a\n1\n2\n", [], "two columns"),
        ("a,b\n" + "1,x\n2,x\n" * 4, ["--label", "b"], "one value"),
        ("a,kind\n1,x\n", ["--label", "knid"], "Did you mean 'kind'?"),
        ("a,b\n1,x\n", ["seperator=;"], "Did you mean 'separator'?"),
    ],
)
def test_unusable_data_gives_no_config(cli, text, arguments, message):
    Path("t.csv").write_text(text)
    result = cli("init", "t.csv", *arguments)
    assert result.code == 1
    assert message in result.err
    assert not Path("t.yaml").exists()


def test_images_from_a_split_folder_to_predictions(cli, write_images):
    write_images(Path("pets/train"))
    write_images(Path("pets/test"), 3)
    assert "20 images, read as 8×10 in gray" in cli("init", "pets").out
    held_out = scores(cli, "pets.yaml")
    assert held_out["accuracy"] == 1
    assert json.loads(cli("eval", "run", "pets/test", "--json").out) == pytest.approx(held_out)
    rows = cli("predict", "run", "pets/test").rows
    expected = [(f"{name}/{number}.png", name) for name in ("'=light", "dark") for number in range(3)]
    assert [(row["file"], row["prediction"]) for row in rows] == expected
    assert "would be lost" in cli("predict", "run", "pets/test", "-o", "pets/test/dark/0.png").err


@pytest.mark.filterwarnings("always")
def test_a_split_folder_is_not_taken_for_classes(cli, write_images):
    write_images(Path("pets/train"))
    write_images(Path("pets/val"))
    Path("pets/train/dark/photo.HEIC").touch()
    assert "such as dark/photo.HEIC" in cli("init", "pets").err
    assert "split into parts" in cli("check", "pets.yaml", "data.train.image_folder.path=pets").err


def test_a_long_tail_is_not_lost_to_the_bounded_scaling(cli):
    x = np.random.default_rng(0).lognormal(sigma=1.2, size=1200)
    write_table("t.csv", {"x": x, "y": x})
    assert cli("init", "t.csv", "--label", "y").code == 0
    assert cli("train", "t.yaml", "train.refit=false", "model.layers.0.tabm.members=4", "--out", "run").code == 0
    write_table("new.csv", {"x": [1, 8, 16]})
    predictions = [float(row["prediction"]) for row in cli("predict", "run", "new.csv").rows]
    assert predictions == pytest.approx([1, 8, 16], rel=0.1)
