"""Packed columns behave as lists of texts do, and tables of many blocks are read as the csv module reads them."""

import csv
import random

import numpy as np
import pytest

import fei
from fei.data.tables.number_parsing import plain_numbers
from fei.data.tables.text_column import TextColumn
from fei.errors import DataError


@pytest.mark.parametrize("length", [0, 1, 255, 256, 257, 1000])
def test_a_column_equals_its_list(length):
    texts = random.Random(length).choices(["", "NA", "NAN", "1.5", "a\0b", "é😀", "7"], k=length)
    column = TextColumn.of(texts)
    assert (len(column), list(column)) == (length, texts)
    assert [column[row] for row in range(-length, length)] == texts * 2
    for rows in (slice(None, None, 300), slice(3, None), slice(None, None, -2)):
        assert column[rows] == texts[rows]
    for text in ("", "NA", "N", "a", "a\0b", "7", "é😀"):
        assert (text in column, column.count(text)) == (text in texts, texts.count(text))
    assert list(column.blanked({"NA", "7", "?"})) == ["" if text in ("NA", "7") else text for text in texts]


def test_plain_numbers_are_rounded_as_float_does():
    rng = np.random.default_rng(0)
    texts = list(map(repr, (rng.normal(size=3000) * 10.0 ** rng.integers(-30, 30, 3000)).tolist()))
    texts[:4], texts[300], texts[600:603] = ["", "", "", "9007199254740993"], "1" * 30, ["+1", ".5", "007"]
    np.testing.assert_array_equal(plain_numbers(TextColumn.of(texts)), [float(text or "nan") for text in texts])
    for text in ("1-2", "e", "1,5", "-", "1 2"):
        assert plain_numbers(TextColumn.of(["1", text])) is None


def test_a_table_of_many_blocks_keeps_its_cells_and_lines(tmp_path):
    words = random.Random(0).choices(["a", "b, c", 'say "d"', "e\nf", "g h"], k=700)
    rows = [[str(row), word] for row, word in enumerate(words)]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["x", "y"], *rows])
    dataset = fei.data.csv(tmp_path / "t.csv", "y")
    assert dataset.table.rows == rows
    assert dataset.table.lines.tolist() == [2 + row + words[:row].count("e\nf") for row in range(700)]
    assert dataset.select([699, 3, 256]).select([2, 0]).table.rows == [rows[256], rows[699]]


@pytest.mark.parametrize(
    "train, new",
    [
        ("a,quality,y\n1,Average,u\n2,Good,v\n", "a,quality\n1,Good\n2,Average\n"),
        ("a,quality,y\n1,Sum,u\n2,Good,v\n", "Quality,a\nGood,1\nSUM,2\n"),
        ("# of rooms,m,y\n1,10,2.5\n2,20,3.5\n", "# of rooms,m\n1,10\n2,20\n"),
        ("# of rooms,m,y\n1,10,2.5\n2,20,3.5\n", "m,# of rooms\n10,1\n20,2\n"),
        ("m,# of rooms,y\n10,1,2.5\n20,2,3.5\n", "# of rooms,m\n1,10\n2,20\n"),
    ],
)
def test_what_training_saw_is_neither_a_total_nor_a_comment(tmp_path, train, new):
    (tmp_path / "train.csv").write_text(train)
    (tmp_path / "new.csv").write_text(new)
    steps = fei.data.csv(tmp_path / "train.csv", "y").preprocessing
    assert next(fei.data.for_prediction(steps, tmp_path / "new.csv").batches())["data"][:, 0].tolist() == [-1, 1]


def test_a_category_does_not_excuse_a_total_in_another_column(tmp_path):
    (tmp_path / "new.csv").write_text("id,a,quality\nx,1,Good\nAverage,1,Good\n")
    train = fei.data.data_frame({"a": [1, 2], "quality": ["Average", "Good"]})
    with pytest.raises(DataError, match="the last row says 'Average'"):
        fei.data.csv(tmp_path / "new.csv", like=train)
