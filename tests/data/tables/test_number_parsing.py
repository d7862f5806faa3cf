"""The training table's decimal marks are saved, and settle what a later table leaves open."""

import json

import pytest

from fei import data
from fei.errors import DataError

GERMAN = "km;kg;price\n1.500;3;2,5\n2.250;4;3,5\n900;5;1,5\n"


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "a.csv").write_text(text)
        return tmp_path / "a.csv"

    return file


@pytest.fixture(params=[",", None], ids=["given", "detected"])
def fitted(request, file):
    dataset = data.csv(file(GERMAN), label="price", decimal=request.param, standardize=False)
    assert rows(dataset)[0] == [1500, 3]
    return json.loads(json.dumps(dataset.preprocessing))


def rows(dataset):
    return next(iter(dataset))["data"].tolist()


def test_predicting(fitted, file):
    assert rows(data.for_prediction(fitted, file("km;kg\n1.500;1,250\n"))) == [[1500, 1.25]]


@pytest.mark.parametrize("text", ["km,kg\n1.500,2.5\n", "km;kg\n1.500;2.5\n"])
def test_a_file_that_shows_another_mark_is_followed_with_a_warning(fitted, file, text):
    with pytest.warns(UserWarning, match="column 'km'.* but training had ','"):
        assert rows(data.for_prediction(fitted, file(text))) == [[1.5, 2.5]]


def test_a_lone_column(file):
    train = data.csv(file(GERMAN), label="price", columns="km", standardize=False)
    assert rows(data.csv(file("km\n1.500\n"), like=train)) == [[1500]]


def test_another_separator_leaves_the_mark_ambiguous(fitted, file):
    with pytest.raises(DataError, match=r"'1\.500' is ambiguous"):
        data.csv(file("km,kg\n1.500,2\n"), like=fitted)
    assert rows(data.csv(file("km,kg\n1.500,2\n"), like=fitted, decimal=".")) == [[1.5, 2]]


def test_a_float_in_a_data_frame_has_no_thousands(fitted):
    assert rows(data.data_frame({"km": ["1.500"], "kg": [1.125]}, like=fitted)) == [[1500, 1.125]]
    assert rows(data.data_frame({"kg": [1.125]}, decimal=",", standardize=False)) == [[1.125]]


def test_each_column_keeps_its_own_mark(file):
    train = data.csv(file("a;b\n1,5;1.5\n"), standardize=False)
    assert rows(data.csv(file("a;b\n1.250;1.250\n"), like=train)) == [[1250, 1.25]]
    assert rows(data.csv(file("a;b\n1.250;2.5\n"), like=train)) == [[1250, 2.5]]


def test_without_saved_marks_the_file_decides(fitted, file):
    del fitted["decimals"], fitted["separator"]
    assert rows(data.csv(file("km;kg\n1.500;2,5\n"), like=fitted)) == [[1500, 2.5]]
