"""Applies fitted preprocessing: from a table's text to a value for each cell."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Preprocessing
from fei.data.tables.category_normalization import spelling_key
from fei.data.tables.dates import DAY, read_dates
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.number_parsing import Notation, exact_value, read_numbers
from fei.data.tables.table import Table
from fei.errors import BadArgument, suggest, warn

_KEYS = {"columns", "label", "standardize", "missing", "missing_values", "unknown"}
_ROWS_IN_CACHE = 4096


def saved_preprocessing(like: object) -> Preprocessing:
    """Return a copy of the table preprocessing of a `like=` argument."""
    fitted = getattr(like, "preprocessing", like)
    if not isinstance(fitted, Mapping) or fitted.get("source") != "csv" or not fitted.keys() >= _KEYS:
        raise BadArgument(f"like takes a dataset from csv or data_frame, or its preprocessing, not {like!r:.80}.")
    return copy.deepcopy(dict(fitted))


def is_number_column(column: Preprocessing) -> bool:
    return "categories" not in column and "date" not in column


def read_values(
    fitted: Preprocessing,
    table: Table,
    features: Sequence[int],
    labels: Sequence[int],
    texts: Mapping[int, Sequence[str]],
    options: CellOptions,
) -> tuple[NDArray[np.float64], NDArray[Any] | None]:
    """Return the features and the labels. A cell gives a number, a date's seconds, a category's code, or NaN for a gap.

    An unknown category's code is the number of categories. A column of dates that is being fitted saves its order.
    """
    columns = dict(zip(features, fitted["columns"], strict=True))
    names = {position: column["name"] for position, column in columns.items() if is_number_column(column)}
    names |= {} if "classes" in fitted else dict(zip(labels, fitted["label"], strict=False))
    units = {position: fitted.get("units", {}).get(name, "") for position, name in names.items()}
    marks = {position: mark for position, name in names.items() if (mark := fitted.get("decimals", {}).get(name))}
    trained = Notation(units, marks, fitted.get("separator"))
    values = read_numbers(table, {position: texts[position] for position in names}, options.decimal, trained)
    for position, column in columns.items():
        if "categories" in column:
            fix = "Pass unknown='ignore' to read it as none of them." if options.unknown in (None, "error") else None
            values[position] = _codes(table, position, texts[position], column["categories"], "category", fix)
        elif "date" in column:
            values[position] = _seconds(table, position, texts[position], column, options.day_first)
    data = np.empty((len(table), len(features)))
    for start in range(0, len(data) if features else 0, _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        data[rows].T[...] = [values[position][rows] for position in features]

    if not labels:
        return data, None
    if "classes" not in fitted:
        return data, np.stack([values[position] for position in labels], axis=1, dtype=np.float32)
    fix = f"To predict without the labels, pass ignore={fitted['label']}."
    return data, _codes(table, labels[0], texts[labels[0]], fitted["classes"], "class", fix).astype(np.int64)


def _seconds(
    table: Table, position: int, texts: Sequence[str], column: Preprocessing, day_first: bool | None
) -> NDArray[np.float64]:
    seconds, found = read_dates(table, position, texts, column.get("day_first") if day_first is None else day_first)
    if not column["date"]:
        column["day_first"] = found
    elif "trend" not in column["date"]:
        for row in np.flatnonzero(np.abs(seconds) > 2 * DAY)[:1]:
            raise table.error(row, position, f"{texts[row]!r:.60} is a date, but training had times of day alone.")
    return seconds


def _codes(
    table: Table, position: int, texts: Sequence[str], known: Sequence[str], kind: str, fix: str | None
) -> NDArray[np.float64]:
    """Return each text's code. An unseen text raises an error that suggests `fix`, if there is one."""
    codes = category_codes(texts, known)
    for text, code in codes.items():
        if code == len(known) and fix:
            problem = f"the {kind} {text!r:.60} was not in the training data. {suggest(text, known)} {fix}"
            raise table.error(texts.index(text), position, problem)
    return np.fromiter(map(codes.__getitem__, texts), np.float64, len(texts))


def category_codes(texts: Iterable[str], known: Sequence[str]) -> dict[str, float]:
    """Map these texts and the known ones to their index in `known`, an unseen one to its length, and "" to NaN."""
    codes: dict[str, float] = {"": np.nan} | {text: code for code, text in enumerate(known)}
    if not (others := [text for text in dict.fromkeys(texts) if text not in codes]):
        return codes
    values = [exact_value(text) for text in known]
    counts = Counter(values)
    by_value = {value: code for code, value in enumerate(values) if value is not None and counts[value] == 1}
    by_spelling = {spelling_key(text): code for code, text in enumerate(known)}
    is_loose = len(by_spelling) == len(known)  # if training kept "a" and "A" apart, match exactly
    for text in others:
        if is_loose and spelling_key(text) in by_spelling:
            codes[text] = by_spelling[spelling_key(text)]
        else:
            codes[text] = len(known) if (value := exact_value(text)) is None else by_value.get(value, len(known))
    return codes


def warn_of_surprises(fitted: Preprocessing, values: NDArray[np.float64], origin: str) -> None:
    """Give one warning that counts the cells of a kind that training did not have."""
    new, gaps, far = {}, {}, {}
    for column, cells in zip(fitted["columns"], values.T, strict=True):
        name = column["name"]
        if "categories" in column and fitted["unknown"] == "warn":
            new[name] = np.count_nonzero(cells == len(column["categories"]))
        if "gaps" not in column and fitted["missing"] == "indicate":
            gaps[name] = np.count_nonzero(np.isnan(cells))
        if "range" in column and "trend" in column.get("date", ["trend"]):
            low, high = column.get("flag", column["range"])
            far[name] = np.count_nonzero(np.abs(cells - (low + high) / 2) > 1.5 * (high - low))
    kinds = [
        (new, "a new category, read as none of the known ones"),
        (gaps, "a gap where training had none, read as a typical value or no category"),
        (far, "a value far outside the training range, read as a less extreme one"),
    ]
    sentences = []
    for counts, what in kinds:
        if total := sum(counts.values()):
            named = [f"{name!r:.40} ({count:,})" for name, count in counts.items() if count]
            where = ", ".join(named[:10]) + (f" and {len(named) - 10} more columns" if len(named) > 10 else "")
            sentences.append(f"{total:,} {'cell has' if total == 1 else 'cells have'} {what}: {where}.")
    if sentences:
        warn(f"{origin}: {' '.join(sentences)}")
