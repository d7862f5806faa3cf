"""A raw export of a table takes the table's own columns, and answers as `fei predict` does."""

import datetime as dt

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import fei
from fei import sym
from fei.errors import BadArgument
from tests.train.export.test_raw import exported, in_empty_folder  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:the data frame")
LENIENT = {"scaling": "robust", "missing": "indicate", "unknown": "warn", "max_categories": 3}


def identity(dataset):
    """A model whose prediction is its features."""
    width = dataset.read(np.arange(1))["data"].shape[1]
    module = fei.Module(sym.flatten(sym.variable("data")), data={"data": (None, width)}, labels=[])
    module.preprocessing = dataset.preprocessing
    return module


def as_inputs(frame):
    def convert(cells):
        if any(isinstance(cell, str) for cell in cells):
            return np.array([cell or "" for cell in cells], object)
        if any(isinstance(cell, dt.datetime) for cell in cells):
            return np.array([cell.replace(tzinfo=dt.UTC).timestamp() if cell else np.nan for cell in cells])
        return np.array(cells, np.float32)

    return {name: convert(cells) for name, cells in frame.items()}


def table(seed, shops):
    rng = np.random.default_rng(seed)
    frame = {
        "data": rng.normal(size=200).tolist(),  # these two names are also the network's
        "t0": rng.choice([0.1, 0.7], 200).tolist(),
        "größe m²": rng.choice([-999, 1, 2, 50], 200).tolist(),
        "shop": rng.choice(shops, 200).tolist(),
        "zip": rng.choice(["007", "02139"] + ["7", "2139.0", "1"] * seed, 200).tolist(),
        "when": [dt.datetime(1950, 1, 1) + dt.timedelta(seconds=int(n)) for n in rng.integers(0, 3e9, 200)],
    }
    return {name: [None if rng.random() < 0.1 else cell for cell in cells] for name, cells in frame.items()}


@pytest.mark.parametrize(
    "options",
    [
        LENIENT,
        LENIENT | {"keep_na": "shop", "missing_values": ["NA", -999]},
        {"missing": "mean", "unknown": "ignore"},
        {"missing": 5, "unknown": "ignore", "standardize": False},
    ],
)
def test_features_equal_the_datasets(options):
    shops = ["Köln", "Bonn", "Bad Ems", "Ulm", "Jena", "NA"]
    labelled = table(0, shops) | {"y": np.linspace(0, 1, 200)}
    train = fei.data.data_frame(labelled, "y", dates="when", categorical="zip", **options)
    new = table(1, [*shops, "KÖLN", "bad ems", "Rome"])
    new["data"][:2], new["t0"][:2] = [1e30, -1e30], [52, -3]
    expected = fei.data.data_frame(new, like=train).read(np.arange(200))["data"]
    np.testing.assert_allclose(exported(identity(train))(**as_inputs(new))["prediction"], expected, 1e-5, 1e-6)


def test_what_prediction_refuses_fails_in_the_file():
    run = exported(identity(fei.data.data_frame({"x": [1, 3], "city": ["a", "b"]})))
    assert run(**as_inputs({"x": [3], "city": ["a"]}))["prediction"].tolist() == [[1, 1, 0]]
    with pytest.raises(InvalidArgument, match="A value is missing"):
        run(**as_inputs({"x": [None], "city": ["a"]}))
    with pytest.raises(InvalidArgument, match="A category was not in the training data"):
        run(**as_inputs({"x": [1], "city": ["z"]}))


def test_a_column_cannot_have_the_name_of_an_output():
    with pytest.raises(BadArgument, match="keeps the name 'prediction'"):
        exported(identity(fei.data.data_frame({"prediction": [1, 3], "x": [1, 2]})))
