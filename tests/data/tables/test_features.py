"""Robust scaling, gap indicators, dates and columns with many categories, against answers worked out by hand."""

import datetime as dt
import json
import math
import warnings

import numpy as np
import pytest

import fei
from fei.data import data_frame
from fei.errors import BadArgument, DataError

LENIENT = {"scaling": "robust", "missing": "indicate", "unknown": "warn"}


def features(dataset):
    return dataset.read(np.arange(dataset.rows))["data"]


def clip(z):
    return z / np.sqrt(1 + (np.asarray(z) / 3) ** 2)


def seconds(texts, **options):
    return data_frame({"when": texts}, dates="when", missing="indicate", **options)._values[:, 0].tolist()


def utc(*fields):
    return dt.datetime(*fields, tzinfo=dt.UTC).timestamp()


def test_continuous_features_come_first_and_are_bounded():
    frame = {
        "city": [*"abab", None],
        "flag": [3, 7, 3, 3, 3],
        "x": [1, 2, 3, 4, 1e30],
        "rare": [0, 0, 0, 8, None],
    }
    frame |= {"tied": [-2, 0, 0, 0, 6]}
    dataset = data_frame(frame, **LENIENT)
    assert dataset.preprocessing["numbers"] == ["x", "tied"]
    expected = [[*clip([-1, -0.5, 0, 0.5]), 3], clip([-0.5, 0, 0, 0, 1.5])]
    expected += [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 1], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1]]
    np.testing.assert_allclose(features(dataset).T, expected, atol=1e-6)


def test_surprises_give_an_answer_and_one_warning():
    train = data_frame({"x": [1, 2, 3], "liens": [0, 1, 0], "city": list("aba")}, **LENIENT)
    like = json.loads(json.dumps(train.preprocessing, sort_keys=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data_frame({"x": [4], "liens": [1], "city": ["B"]}, like=like)
        new = data_frame({"x": [None, 2], "liens": [52, 0], "city": ["y", "z"]}, like=like)
    [message] = [str(warning.message) for warning in caught]
    assert all(part in message for part in ("2 cells have a new category", "'city' (2)", "'x' (1)", "'liens' (1)"))
    assert features(new).tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        *((text, (2024, 3, 25)) for text in ("2024-03-25", "2024/3/25", "25.03.2024", "3/25/24", "25-03-24")),
        *((text, (2024, 3, 25)) for text in ("25 Mar 2024", "25-MAR-24", "Monday, March 25th, 2024", "20240325")),
        *((text, (2024, 9, 1)) for text in ("2024-09", "Sept. 2024", "09/2024", "2024 Sep", "01SEP2024")),
        ("12/31/69", (1969, 12, 31)),
        ("2024-03-25T14:30:15.25Z", (2024, 3, 25, 14, 30, 15, 250_000)),
        ("2024-03-25 01:00:00+05:30", (2024, 3, 24, 19, 30)),
        ("Mon, 25 Mar 2024 23:00:00 -0800", (2024, 3, 26, 7)),
        ("3/25/2024 12:05 AM", (2024, 3, 25, 0, 5)),
        ("March 25, 2024 at 3 p.m.", (2024, 3, 25, 15)),
        ("12:30 pm", (1970, 1, 1, 12, 30)),
        (dt.datetime(2024, 3, 25, 8, tzinfo=dt.timezone(dt.timedelta(hours=-3))), (2024, 3, 25, 11)),
        (dt.date(1850, 2, 28), (1850, 2, 28)),
        (dt.time(6, 15), (1970, 1, 1, 6, 15)),
    ],
)
def test_spellings_of_dates(text, fields):
    assert seconds([text]) == [utc(*fields)]


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_numpy_dates(unit):
    found = seconds(np.array(["2024-03-25", "NaT"], f"datetime64[{unit}]"))
    np.testing.assert_equal(found, [utc(2024, 3, 25), np.nan])


def test_the_column_settles_day_and_month_and_prediction_keeps_that():
    train = data_frame({"when": ["01/02/2024", "13/05/2024"]}, dates="when")
    assert data_frame({"when": ["03/04/2024"]}, like=train)._values[0, 0] == utc(2024, 4, 3)
    assert data_frame({"when": ["03/04/2024"]}, like=train, day_first=False)._values[0, 0] == utc(2024, 3, 4)
    with pytest.raises(DataError, match="has the month first"):
        data_frame({"when": ["02/13/2024"]}, like=train)
    assert seconds(["01/02/2024"], day_first=False) == [utc(2024, 1, 2)]


@pytest.mark.parametrize(
    ("texts", "problem"),
    [
        (["01/01/2024", "01/02/2024"], "row 1.*ambiguous.*day_first"),
        (["13/01/2024", "01/13/2024"], "row 1.*has the month first"),
        *(([text], "is not a date") for text in ("2023-02-29", "25:00", "13:00 PM", "soon", "2024-01-01 10:00 EST")),
    ],
)
def test_dates_that_are_refused(texts, problem):
    with pytest.raises(DataError, match=problem):
        seconds(texts)


def test_date_features_agree_with_the_calendar():
    offsets = np.random.default_rng(0).integers(0, 250 * 365 * 86_400, 500).tolist()
    moments = [dt.datetime(1880, 1, 1) + dt.timedelta(seconds=offset) for offset in offsets]
    data = features(data_frame({"when": [*moments, None]}, dates="when", **LENIENT))
    low, median, high = np.quantile(offsets, [0.25, 0.5, 0.75])
    for moment, offset, row in zip(moments, offsets, data, strict=False):
        year = (moment.replace(year=2000).timetuple().tm_yday - 1) / 366
        expected = [clip((offset - median) / (high - low))]
        for phase in (year, offset % 86_400 / 86_400):
            expected += [2 * phase - 1, math.sin(math.tau * phase), math.cos(math.tau * phase)]
        np.testing.assert_allclose(row, [*expected, *np.eye(7)[moment.weekday()], 0], atol=1e-6)
    assert data[-1].tolist() == [0] * 14 + [1]


@pytest.mark.parametrize(
    ("texts", "width"), [(["2024-01", "2024-02"], 4), (["2024-01-01", "2024-01-02"], 11), (["9:00", "17:00"], 3)]
)
def test_dates_give_only_what_they_tell(texts, width):
    assert features(data_frame({"when": texts}, dates="when")).shape == (2, width)


def test_many_categories_give_their_frequency_and_mean():
    frame = {"shop": list("aaabbc"), "y": [1.5, 1.5, 1.5, -1.5, -1.5, -1.5]}
    train = data_frame(frame, "y", max_categories=1, **LENIENT | {"unknown": "ignore"})
    assert train.preprocessing["numbers"] == ["shop: frequency", "shop: mean of y"]
    frequency = 2 * np.log([4, 3, 2, 1]) / np.log(4) - 1
    expected = [frequency, clip([3 / 8, -2 / 7, -1 / 6, 0]), [1, 0, 0, 0]]
    np.testing.assert_allclose(features(data_frame({"shop": list("abcz")}, like=train)).T, expected, atol=1e-5)


@pytest.mark.parametrize("classes", [0, 2, 12])
def test_a_category_does_not_leak_its_row_label(classes):
    rng = np.random.default_rng(0)
    shops, y = rng.integers(0, 1500, 3000), rng.integers(0, classes, 3000) if classes else rng.normal(size=3000)
    whole = data_frame({"shop": [f"s{shop}" for shop in shops], "y": y}, "y", max_categories=4, **LENIENT)
    rest, held_out = whole.split(0.3)
    assert len(whole.preprocessing["numbers"]) == (9 if classes == 12 else 2)
    assert sum(rest.preprocessing["columns"][0]["counts"]) == rest.rows

    def leak(dataset):
        labels = dataset.read(np.arange(dataset.rows))["label"].ravel()
        target = labels == int(whole.preprocessing["averaged"][0]) if classes else labels
        return abs(np.corrcoef(features(dataset)[:, 1], target)[0, 1])

    assert max(map(leak, (whole, rest, held_out, rest.select(np.arange(1000))))) < 0.1
    assert leak(data_frame({"shop": [f"s{shop}" for shop in shops], "y": y}, like=whole)) > 0.5


def test_permuting_moves_all_features_of_one_column_together():
    frame = {"x": range(40), "shop": [f"s{row % 7}" for row in range(40)], "y": np.linspace(0, 1, 40)}
    dataset = data_frame(frame, "y", max_categories=2, **LENIENT)
    before, after = features(dataset), features(dataset.permuted(1, seed=0))
    assert after[:, 0].tolist() == before[:, 0].tolist() and after.tolist() != before.tolist()
    assert sorted(after[:, 1:].tolist()) == sorted(before[:, 1:].tolist())
    assert features(dataset).tolist() == before.tolist()


def test_na_can_be_a_value_in_one_column():
    frame = {"region": ["NA", "EU"], "x": ["NA", "1"]}
    train = fei.data.data_frame(frame, "region", keep_na="region", missing="indicate")
    assert train.preprocessing["classes"] == ["EU", "NA"]
    assert data_frame(frame, like=train).read(np.arange(2))["label"].tolist() == [1, 0]


@pytest.mark.parametrize(
    "options",
    [{"scaling": "rank"}, {"scaling": "robust", "standardize": False}, {"max_categories": -1}, {"day_first": 1}],
)
def test_bad_options(options):
    with pytest.raises(BadArgument, match=next(iter(options))):
        data_frame({"x": [1, 2]}, **options)
