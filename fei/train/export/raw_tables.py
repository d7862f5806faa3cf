"""The front end of a raw export for a table: from one input for each column to the network's features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fei.data.tables.encoder import FeatureEncoder
from fei.data.tables.missing_values import MISSING_VALUES
from fei.data.tables.number_parsing import exact_value
from fei.data.tables.transform import category_codes
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import FLOAT32, INT64
from fei.train.export.recording import FLOAT64, Recorded

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2


def input_dtype(column: Mapping[str, Any]) -> np.dtype:
    """Strings for categories, float64 seconds for dates, and float32 for numbers."""
    return np.dtype(object) if "categories" in column else FLOAT64 if "date" in column else FLOAT32


def prepare_table(onnx: Emitter, preprocessing: Mapping[str, Any]) -> tuple[str, int]:
    """Add the nodes that encode inputs (N,) named after the columns. Return the features and their number."""
    columns = preprocessing["columns"]
    values = np.concatenate([_values(onnx, column, preprocessing) for column in columns], axis=1)
    encoder = FeatureEncoder(preprocessing)
    features = encoder(values)
    if preprocessing["missing"] in ("error", "drop"):
        features = _refuse(features, np.isnan(values), "A value is missing")
    if preprocessing["unknown"] == "error":
        sizes = np.array([len(column["categories"]) if "categories" in column else np.nan for column in columns])
        features = _refuse(features, values == sizes, "A category was not in the training data")
    return features.name, len(encoder.features)


def _values(onnx: Emitter, column: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> Any:
    """One column's values (N, 1), as `read_values` gives them."""
    markers = MISSING_VALUES if preprocessing["missing_values"] is None else preprocessing["missing_values"]
    tensor = onnx.node("Unsqueeze", column["name"], [1])
    if "categories" not in column:
        values: Any = Recorded(onnx, tensor, input_dtype(column))
        for number in [] if "date" in column else map(exact_value, markers):
            values = values if number is None else np.where(values == float(number), np.nan, values)
        return values.astype(FLOAT64)
    known = column["categories"]
    codes = {text: int(code) for text, code in category_codes(_spellings(known), known).items() if text}
    keeps_na = column["name"] in preprocessing.get("keep_na", ())
    codes |= {text: -1 for text in ["", *markers] if not (keeps_na and text == "NA")}
    mapping = {"keys_strings": list(codes), "values_int64s": list(codes.values()), "default_int64": len(known)}
    values = Recorded(onnx, onnx.node("LabelEncoder", tensor, domain=ML_DOMAIN, **mapping), INT64).astype(FLOAT64)
    return np.where(values == -1, np.nan, values)


def _spellings(known: Sequence[str]) -> list[str]:
    """Usual other spellings of the categories. ONNX matches strings exactly, so each must be listed."""
    cases = [change(text) for text in known for change in (str.lower, str.upper, str.capitalize, str.title)]
    numbers = [value for value in map(exact_value, known) if value is not None and abs(value) < 1e15]
    return [*cases, *(text for value in numbers for text in (str(int(value)), str(float(value))))]


def _refuse(features: Recorded, is_wrong: Any, problem: str) -> Recorded:
    """The features, or a failed run. ONNX has no assertion, but an index out of range fails with its node's name."""
    onnx = features.onnx
    index = onnx.node("ReduceMax", is_wrong.astype(INT64).name, [1])
    zero = onnx.node("Gather", np.zeros(1, FLOAT32), index)
    onnx.nodes[-1].name = problem
    return Recorded(onnx, onnx.node("Add", features.name, zero), FLOAT32)
