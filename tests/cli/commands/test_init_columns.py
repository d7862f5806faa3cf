"""What `fei init` makes of codes, NA, dates and untidy columns."""

import datetime as dt

import numpy as np
import onnxruntime
import pytest

import fei
from tests.cli.commands.test_init import source, write_table

ROWS = range(120)


def init(cli, columns):
    write_table("t.csv", columns)
    result = cli("init", "t.csv", "--label", "y")
    assert result.code == 0, result.err
    return " ".join(result.out.split()), fei.data.csv(**source()).preprocessing


def test_codes_with_leading_zeros_are_categories(cli):
    columns = {"area": [f"{row % 30:05}" for row in ROWS], "Zip Code": [90_000 + row % 9 for row in ROWS]}
    columns |= {"serial": [f"{7 * row:04}" for row in ROWS], "y": [f"{row % 25 * 3:03}" for row in ROWS]}
    out, fitted = init(cli, columns)
    assert "'area' holds codes" in out and "'y' holds codes" in out
    assert [column["categories"][1] for column in fitted["columns"]] == ["00001", "90001"]
    assert fitted["classes"][:2] == ["000", "003"]


def test_na_among_codes_is_a_class(cli):
    out, fitted = init(cli, {"x": [row % 7 for row in ROWS], "y": ["NA", "EU", "APAC"] * 40})
    assert "'y' has NA among codes" in out
    assert fitted["classes"] == ["APAC", "EU", "NA"]


@pytest.mark.parametrize(("x", "y"), [("NA", "EU"), (3, "Europe")])
def test_na_that_is_read_as_missing_is_named(cli, x, y):
    out, fitted = init(cli, {"x": [1, x, 2, 5] * 30, "pool": ["good", "NA"] * 60, "y": ["NA", y, "US"] * 40})
    assert "The text NA in 'y' is read as missing" in out and "keep_na=['pool']" in out
    assert fitted["classes"] == [y, "US"]
    assert cli("init", "t.csv", "--label", "y", "--force", "keep_na=['y']").code == 0
    assert "NA" in fei.data.csv(**source()).preprocessing["classes"]


def test_untidy_columns_are_used(cli):
    columns = {
        "flag": [True, False] * 60,
        "sparse": [1.5, 2.5, 4, *[""] * 117],
        "constant": [7] * 120,
        "ratio": ["inf", ".", 2, 3] * 30,
        "case": ["a", "A", "b"] * 40,
        "many": [f"shop {row % 70}" for row in ROWS],
        "unlabelled": [*[""] * 119, 1],
        "y": [*["u", "v"] * 59, "rare", ""],
    }
    _, fitted = init(cli, columns)
    assert [column["name"] for column in fitted["columns"]] == list(columns)[:6]
    assert fitted["columns"][3]["flag"] == [2, 3]


def test_a_raw_export_answers_as_predict_does(cli):
    days = [dt.date(2024, 1, 1) + dt.timedelta(row) for row in ROWS]
    columns = {"day": [f"{day:%d/%m/%Y}" for day in days], "x": [row % 5 or "" for row in ROWS]}
    init(cli, columns | {"city": ["a", "b"] * 60, "y": ["work" if day.weekday() < 5 else "rest" for day in days]})
    assert cli("train", "t.yaml", "train.epochs=2", "--out", "run").code == 0
    write_table("new.csv", {"day": ["02/03/2024", ""], "x": ["", 2], "city": ["a", "z"]})
    predicted = cli("predict", "run", "new.csv")
    assert predicted.err.count("warning") == 1 and "'city' (1)" in predicted.err
    assert cli("export", "run", "--raw", "-o", "raw.onnx").code == 0
    inputs = {"day": np.array([dt.datetime(2024, 3, 2, tzinfo=dt.UTC).timestamp(), np.nan])}
    inputs |= {"x": np.array([np.nan, 2], np.float32), "city": np.array(["a", "z"], object)}
    label, probabilities = onnxruntime.InferenceSession("raw.onnx").run(None, inputs)
    assert label.tolist() == [row["prediction"] for row in predicted.rows]
    np.testing.assert_allclose(probabilities[:, 1], [float(row["probability_work"]) for row in predicted.rows], 1e-4)


@pytest.mark.parametrize(
    "first, name", [("# of rooms", "# of rooms"), ("# Of Rooms", "# Of Rooms"), ("# rooms", "rooms")]
)
def test_a_number_sign_may_start_the_header(cli, first, name):
    write_table("t.csv", {first: [row % 5 for row in ROWS], "y": [row / 7 for row in ROWS]})
    assert cli("init", "t.csv").code == 0
    table = fei.data.csv(**source()).table
    assert table.header == [name, "y"] and len(table.rows) == len(ROWS)


def test_other_columns_show_the_labels_decimal_mark(cli):
    init(cli, {"baths": [1.5 + row % 3 for row in ROWS], "y": [f'"${101 + row},000"' for row in ROWS]})
    for dataset in (fei.data.csv(**source()), fei.data.csv("t.csv", "y")):
        assert next(dataset.in_order().batches())["label"][:2, 0].tolist() == [101_000, 102_000]


def test_a_padded_marker_is_counted_as_training_reads_it(cli):
    write_table("t.csv", {"x": ["XX" if row == 3 else row / 7 for row in ROWS], "y": ["uv"[row % 2] for row in ROWS]})
    assert "This fills 1 gap" in cli("init", "t.csv", 'missing_values=[" XX"]').out
