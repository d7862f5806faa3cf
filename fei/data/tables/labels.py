"""The labels of a table that has no features: a class, numbers, or any number of classes for each row."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Preprocessing
from fei.data.tables.fit import FEW_VALUES, MAX_CATEGORIES, fit_classes, fit_notation
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.number_parsing import exact_value
from fei.data.tables.table import Table
from fei.data.tables.transform import read_values
from fei.errors import BadArgument, suggest, warn

LabelTask = Literal["classification", "regression", "multilabel"]

FLAGS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
DELIMITERS = "|;,"
_QUOTED = r"'[^'\\]*'" + r'|"[^"\\]*"'
_PYTHON_LIST = re.compile(rf"\[(?:(?:{_QUOTED}),?\s*)*\]")  # NumPy writes no commas


def fit_labels(
    table: Table, labels: Sequence[int], task: LabelTask | None, categorical: set[int], options: CellOptions
) -> Preprocessing:
    """Return the `label` columns, the `task`, and the `classes` or the numbers' notation."""
    if task not in (None, *get_args(LabelTask)):
        raise BadArgument(f"task must be 'classification', 'regression' or 'multilabel', not {task!r:.80}.")
    names = [table.header[position] for position in labels]
    fitted: Preprocessing = {"label": names, "missing_values": options.missing_values}
    if not labels:
        return fitted
    multilabel = fitted | {"task": "multilabel"}
    cells = {text for position in labels for text in options.texts(table, position)} - {""}
    if len(labels) > 1 and task != "regression" and (task or all(text.lower() in FLAGS for text in cells)):
        return multilabel | {"classes": names}
    plain = [text for text in cells if _as_list(text) is None]
    delimiter = next((mark for mark in DELIMITERS if any(mark in text for text in plain)), DELIMITERS[0])
    holds_lists = len(plain) < len(cells) and len(labels) == 1 and task != "regression" and not categorical
    if task == "multilabel" or holds_lists:
        return multilabel | {"classes": _listed_classes(table, labels[0], cells, delimiter), "delimiter": delimiter}

    table, texts = options.complete_rows(table, [], labels)
    where = f"{table.origin}, column {names[0]!r}"
    values = {exact_value(text) for text in cells}
    are_integers = all(value is not None and value == value.to_integral_value() for value in values)
    if not task and not categorical and len(labels) == 1 and are_integers and values != set(range(len(values))):
        task = "classification" if len(values) <= FEW_VALUES else "regression"
        other = "regression" if task == "classification" else "classification"
        warn(f"{where}: its {len(values)} whole numbers are read for {task}. Pass task={other!r} if that is wrong.")
    if not (classes := fit_classes(table, texts, categorical, task, options)):
        return fitted | {"task": "regression"} | fit_notation(table, texts, options.decimal)
    joined = [text for text in classes if delimiter in text and not cells.isdisjoint(_names(text, delimiter))]
    if joined and not categorical and None in values:
        warn(f"{where}: {joined[0]!r:.60} is read as one class. Pass task='multilabel' if it lists several.")
    return fitted | {"task": "classification", "classes": classes}


def _listed_classes(table: Table, column: int, cells: set[str], delimiter: str) -> list[str]:
    """The classes of a column in which each cell lists some."""
    lists = [_names(text, delimiter) for text in cells]
    found = {name for names in lists for name in names}
    if not 0 < len(found) <= MAX_CATEGORIES:
        raise table.error(0, column, f"there are {len(found):,} classes, not 1 to {MAX_CATEGORIES:,}.")
    sizes, numbers = set(map(len, lists)), set(map(exact_value, found))
    if len(sizes) == 1 and sizes != {1} and all(number is not None and 0 <= number <= 1 for number in numbers):
        raise table.error(0, column, "the lists hold flags or scores. List names, or give each class a column.")
    return sorted(found, key=lambda name: (exact_value(name) or 0, name))


def read_labels(
    fitted: Preprocessing, table: Table, labels: Sequence[int], options: CellOptions
) -> tuple[Table, NDArray[Any]]:
    """Return the rows to use and their labels: int64 class ids (N,), or float32 (N, numbers or classes)."""
    if "delimiter" in fitted:  # an empty cell is a row with none of the classes
        ids = {name: number for number, name in enumerate(fitted["classes"])}
        flags = np.zeros((len(table), len(ids)), np.float32)
        for row, text in enumerate(options.texts(table, labels[0])):
            for name in _names(text, fitted["delimiter"]):
                if name not in ids:
                    problem = f"the class {name!r:.60} was not in the training data. {suggest(name, ids)}"
                    raise table.error(row, labels[0], problem)
                flags[row, ids[name]] = 1
        return table, flags
    table, texts = options.complete_rows(table, [], labels)
    if fitted["task"] != "multilabel":
        _, targets = read_values(fitted | {"columns": []}, table, [], labels, texts, options)
        assert targets is not None
        return table, targets
    for position, column in texts.items():
        for row, text in enumerate(column):
            if text.lower() not in FLAGS:
                raise table.error(
                    row, position, f"{text!r:.60} is neither 0 nor 1. For amounts, pass task='regression'."
                )
    return table, np.array([[FLAGS[text.lower()] for text in texts[col]] for col in labels], np.float32).T.copy()


def _as_list(text: str) -> list[Any] | None:
    """The items of a list as JSON or pandas writes it, or None for any other text."""
    if _PYTHON_LIST.fullmatch(text):
        return [name[1:-1] for name in re.findall(_QUOTED, text)]
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("[") and all(isinstance(item, str | int | float) for item in json.loads(text)):
            return list(json.loads(text))
    return None


def _names(text: str, delimiter: str) -> list[str]:
    items = _as_list(text)
    return [name for item in (text.split(delimiter) if items is None else items) if (name := str(item).strip())]
