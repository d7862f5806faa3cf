"""Applies fitted preprocessing: from a table's text to values, and from values to model inputs."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Preprocessing
from fei.data.tables.category_normalization import spelling_key
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.number_parsing import Notation, exact_value, read_numbers
from fei.data.tables.table import Table
from fei.data.validation import FLOAT32_MAX
from fei.errors import BadArgument, suggest

_KEYS = {"columns", "label", "standardize", "missing", "missing_values", "unknown"}


def saved_preprocessing(like: object) -> Preprocessing:
    """Return a copy of the table preprocessing of a `like=` argument."""
    fitted = getattr(like, "preprocessing", like)
    if not isinstance(fitted, Mapping) or fitted.get("source") != "csv" or not fitted.keys() >= _KEYS:
        raise BadArgument(f"like takes a dataset from csv or data_frame, or its preprocessing, not {like!r:.80}.")
    return copy.deepcopy(dict(fitted))


def read_values(
    fitted: Preprocessing,
    table: Table,
    features: Sequence[int],
    labels: Sequence[int],
    texts: Mapping[int, list[str]],
    options: CellOptions,
) -> tuple[NDArray[np.float64], NDArray[Any] | None]:
    """Return the features, with a number, a category code or NaN (missing) per cell, and the labels."""
    columns = dict(zip(features, fitted["columns"], strict=True))
    names = {position: column["name"] for position, column in columns.items() if "categories" not in column}
    names |= {} if "classes" in fitted else dict(zip(labels, fitted["label"], strict=False))
    units = {position: fitted.get("units", {}).get(name, "") for position, name in names.items()}
    marks = {position: mark for position, name in names.items() if (mark := fitted.get("decimals", {}).get(name))}
    trained = Notation(units, marks, fitted.get("separator"))
    values = read_numbers(table, {position: texts[position] for position in names}, options.decimal, trained)
    for position, column in columns.items():
        if "categories" in column:
            fix = None if options.unknown == "ignore" else "Pass unknown='ignore' to read it as none of them."
            values[position] = _codes(table, position, texts[position], column["categories"], "category", fix)
    data = np.array([values[position] for position in features]).T

    if not labels:
        return data, None
    if "classes" not in fitted:
        return data, np.stack([values[position] for position in labels], axis=1, dtype=np.float32)
    fix = f"To predict without the labels, pass ignore={fitted['label']}."
    return data, _codes(table, labels[0], texts[labels[0]], fitted["classes"], "class", fix).astype(np.int64)


def _codes(
    table: Table, position: int, texts: list[str], known: Sequence[str], kind: str, fix: str | None
) -> NDArray[np.float64]:
    """Return each text's index in `known`. An unseen text raises an error that suggests `fix`, or else gives NaN."""
    codes: dict[str, float] = {"": np.nan} | {text: code for code, text in enumerate(known)}
    values = [exact_value(text) for text in known]
    counts = Counter(values)
    by_value = {value: code for code, value in enumerate(values) if value is not None and counts[value] == 1}
    by_spelling = {spelling_key(text): code for code, text in enumerate(known)}
    is_loose = len(by_spelling) == len(known)  # if training kept "a" and "A" apart, match exactly
    for text in dict.fromkeys(texts):
        if text in codes:
            continue
        if is_loose and spelling_key(text) in by_spelling:
            codes[text] = by_spelling[spelling_key(text)]
            continue
        value = exact_value(text)
        if value not in by_value and fix:
            problem = f"the {kind} {text!r:.60} was not in the training data. {suggest(text, known)} {fix}"
            raise table.error(texts.index(text), position, problem)
        codes[text] = np.nan if value is None else by_value.get(value, np.nan)
    return np.array([codes[text] for text in texts], np.float64)


class FeatureEncoder:
    """Imputes, standardizes and one-hot encodes features. It runs per batch, to keep memory use small."""

    def __init__(self, fitted: Preprocessing) -> None:
        columns = fitted["columns"]
        self._is_code = np.array(["categories" in column for column in columns])
        widths = [len(column["categories"]) if "categories" in column else 1 for column in columns]
        self._starts = np.cumsum([0, *widths[:-1]])
        self.width = sum(widths)
        means = np.array([column["mean"] for column in columns if "mean" in column])
        scales = np.array([column["scale"] for column in columns if "mean" in column])
        self._fill = means if isinstance(fitted["missing"], str) else fitted["missing"]
        self._shift = means if fitted["standardize"] else np.zeros(())
        self._scale = scales if fitted["standardize"] else np.ones(())

    def __call__(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        data = np.zeros((len(values), self.width), np.float32)
        data[:, self._starts[~self._is_code]] = self._numbers(values)
        codes = values[:, self._is_code]
        rows, columns = np.nonzero(~np.isnan(codes))
        data[rows, self._starts[self._is_code][columns] + codes[rows, columns].astype(np.intp)] = 1
        return data

    def overflows(self, values: NDArray[np.float64]) -> list[tuple[int, int]]:
        """Return the row and feature of each value that overflows float32 once standardized."""
        rows, columns = np.nonzero(np.abs(self._numbers(values)) > FLOAT32_MAX)
        return list(zip(rows.tolist(), np.flatnonzero(~self._is_code)[columns].tolist(), strict=True))

    def _numbers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        numbers = values[:, ~self._is_code]
        return np.asarray((np.where(np.isnan(numbers), self._fill, numbers) - self._shift) / self._scale)
