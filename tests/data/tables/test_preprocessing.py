"""Labels, statistics and saved steps."""

import json

import numpy as np
import pytest

from fei.data import SOURCES
from fei.data.tables import data_frame
from fei.errors import BadArgument, DataError


def everything(dataset):
    return dataset.read(np.arange(dataset.rows))


def labelled(labels, **options):
    return data_frame({"x": range(len(labels)), "y": labels}, "y", **options)


@pytest.mark.parametrize(
    ("labels", "classes", "ids"),
    [
        ([3, 1, 2], ["1", "2", "3"], [2, 0, 1]),
        (["+1", "-1"], ["-1", "+1"], [1, 0]),
        (["10", "9", "10.0", "0", "0.0"], ["0", "9", "10"], [2, 1, 2, 0, 0]),
        (["1,000", "10,000", "2.5"], ["2.5", "1,000", "10,000"], [1, 2, 0]),
        ([2**60 + 1, 2**60], [str(2**60), str(2**60 + 1)], [1, 0]),
        ([True, False], ["False", "True"], [1, 0]),
    ],
)
def test_classes(labels, classes, ids):
    dataset = labelled(labels, task="classification")
    assert dataset.preprocessing["classes"] == classes
    np.testing.assert_array_equal(everything(dataset)["label"], np.array(ids, np.int64), strict=True)


def test_without_a_task_no_number_is_changed():
    assert everything(labelled([1, 0, 2]))["label"].tolist() == [1, 0, 2]
    assert everything(labelled([1.5, 2]))["label"].tolist() == [[1.5], [2]]
    assert everything(labelled(range(100, 121)))["label"].tolist() == [[price] for price in range(100, 121)]
    with pytest.raises(DataError, match="task='classification' or task='regression'"):
        labelled(range(100, 120))


def test_regression_on_several_columns():
    dataset = data_frame({"x": [1, 2], "a": [0, 1], "b": [300, 100]}, ["b", "a"], task="regression")
    assert "classes" not in dataset.preprocessing
    np.testing.assert_array_equal(everything(dataset)["label"], np.float32([[300, 0], [100, 1]]), strict=True)
    with pytest.raises(DataError, match="'a' is not a number"):
        labelled(["a", "b"], task="regression")


def test_split_takes_statistics_from_the_training_part():
    x = np.random.default_rng(0).normal(1e9, 3, 30)
    x[::7] = np.nan
    full = data_frame(
        {"x": x, "same": [0.1] * 30, "y": range(30)}, "y", task="regression", missing="mean", shuffle=True
    )
    before = json.dumps(full.preprocessing)
    rest, held_out = full.split(0.3, seed=1)
    known = x[everything(rest)["label"][:, 0].astype(int)]
    for part in (rest, held_out):
        rows = everything(part)["label"][:, 0].astype(int)
        expected = np.nan_to_num((x[rows] - np.nanmean(known)) / np.nanstd(known))
        np.testing.assert_allclose(everything(part)["data"], np.c_[expected, 0 * rows], atol=1e-6)
        assert [row[2] for row in part.table.rows] == list(map(str, rows))
    assert rest.preprocessing == held_out.preprocessing != full.preprocessing
    assert json.dumps(full.preprocessing) == before
    assert (rest.shuffle, held_out.shuffle) == (True, False)


@pytest.fixture
def train():
    return data_frame({"x": [1, 3], "c": ["u", "v"], "y": ["b", "a"]}, "y", missing="drop")


def test_like_takes_columns_by_name_and_fits_nothing(train):
    other = data_frame({"extra": [None] * 2, "C": ["v", "v"], "x": [5, 2], "y": ["b", "b"]}, like=train)
    assert everything(other)["data"].tolist() == [[3, 0, 1], [0, 0, 1]]
    assert everything(other)["label"].tolist() == [1, 1]
    assert other.split(0.5)[0].preprocessing == train.preprocessing
    assert set(everything(data_frame({"x": [1], "c": ["u"], "y": [None]}, like=train))) == {"data"}


@pytest.mark.parametrize(
    ("frame", "message", "option", "data"),
    [
        ({"x": [2], "c": ["w"]}, "row 0, column 'c'.*unknown='ignore'", {"unknown": "ignore"}, [[0, 0, 0]]),
        ({"x": [2], "c": ["u"], "y": ["z"]}, r"class 'z'.*ignore=\['y'\]", {"ignore": ["y"]}, [[0, 1, 0]]),
        ({"x": [None], "c": ["u"]}, "missing='mean'", {"missing": "mean"}, [[0, 1, 0]]),
    ],
)
def test_like_names_the_option_that_resolves_a_mismatch(train, frame, message, option, data):
    with pytest.raises(DataError, match=message):
        data_frame(frame, like=train)
    assert everything(data_frame(frame, like=train, **option))["data"].tolist() == data


def test_like_refuses_a_missing_column_and_overflow(train):
    with pytest.raises(DataError, match="no column 'c'"):
        data_frame({"x": [1]}, like=train)
    with pytest.raises(DataError, match="once standardized"):
        data_frame({"x": [1e30]}, like=data_frame({"x": [0, 1e-20]}))


def test_a_number_that_marks_missing_values():
    dataset = data_frame({"x": [-999.0, 2.0]}, missing_values=[-999], missing=7, standardize=False)
    assert everything(dataset)["data"].tolist() == [[7], [2]]


@pytest.mark.parametrize("frame", [[1], {}, {"x": []}, {"x": 1}, {"x": np.ones((2, 2))}, {"x": [1], "z": [1, 2]}])
def test_bad_frames(frame):
    with pytest.raises(DataError):
        data_frame(frame)


@pytest.mark.parametrize(
    "option", [{"task": "x"}, {"missing": "x"}, {"missing": np.nan}, {"like": {}}, {"columns": ["y"]}, {"ignore": 1.5}]
)
def test_bad_options(option):
    with pytest.raises(BadArgument):
        labelled(["a", "b"], **option)


def test_a_config_can_build_the_source(tmp_path):
    (tmp_path / "t.csv").write_text("1,,3\n4,5,7\n")
    arguments = {"label": -1, "header": False, "missing": 0, "task": "classification", "standardize": False}
    batch = everything(SOURCES.build("csv", {"path": str(tmp_path / "t.csv"), **arguments}))
    assert (batch["data"].tolist(), batch["label"].tolist()) == ([[1, 0], [4, 5]], [0, 1])


def test_a_percentage_is_read_as_written_and_never_mixed_with_a_fraction():
    train = data_frame({"x": ["12.5%", "0", "-3 %"], "y": ["$1.50", "2", "-$4"]}, "y", standardize=False)
    assert everything(train)["data"].tolist() == [[12.5], [0], [-3]]
    assert everything(train)["label"].tolist() == [[1.5], [2], [-4]]
    assert everything(data_frame({"x": ["7%"], "y": [3]}, like=train))["data"].tolist() == [[7]]
    for frame, like in [
        ({"x": [0.07]}, train),
        ({"x": ["7%"], "y": ["€3"]}, train),
        ({"x": ["7%"]}, labelled(["a", "b"])),
    ]:
        with pytest.raises(DataError, match="but the training data has"):
            data_frame(frame, like=like)


def test_spellings_merge_under_the_most_common_and_new_ones_follow():
    train = labelled(["YES", "No", "Yes", "Yes", "no."], merge_spellings=True)
    assert train.preprocessing["classes"] == ["No", "Yes"]
    assert everything(train)["label"].tolist() == [1, 0, 1, 1, 0]
    assert everything(data_frame({"x": [1], "y": ["yES"]}, like=train))["label"].tolist() == [1]
    with pytest.raises(DataError, match="'B' was not in the training data"):
        data_frame({"x": [1], "y": ["B"]}, like=labelled(["a", "A", "b"], categorical="y", merge_spellings=True))
