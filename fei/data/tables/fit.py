"""Fits preprocessing to a training table: column types, categories, classes and statistics, as plain JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Preprocessing
from fei.data.tables.category_normalization import spelling_variants, unify_spellings
from fei.data.tables.dates import date_parts, is_date
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.number_parsing import decimal_marks, exact_value, is_amount, read_column, strip_units
from fei.data.tables.table import Column, Table
from fei.data.validation import check_bool
from fei.errors import BadArgument
from fei.graph.validation import check_int

Task = Literal["classification", "regression"]
Scaling = Literal["standard", "robust"]

MAX_CATEGORIES = 1000
FEW_VALUES = 20
_MAX_AVERAGED = 8


@dataclass(frozen=True)
class FeatureOptions:
    """Options for turning a training table's columns into features."""

    standardize: bool
    scaling: Scaling
    max_categories: int | None

    def __post_init__(self) -> None:
        check_bool("standardize", self.standardize)
        if self.scaling not in ("standard", "robust"):
            raise BadArgument(f"scaling must be 'standard' or 'robust', not {self.scaling!r:.80}.")
        if self.scaling == "robust" and not self.standardize:
            raise BadArgument("standardize=False leaves numbers as they are, so it cannot go with scaling='robust'.")
        if self.max_categories is not None:
            check_int(self.max_categories, "max_categories", minimum=0)


def choose_columns(
    table: Table, label: Sequence[Column], columns: Sequence[Column] | None, ignore: Sequence[Column]
) -> tuple[list[int], list[int]]:
    """Return the positions of the feature columns and of the label columns."""
    labels = [table.find(column) for column in label]
    ignored = table.find_all(ignore)
    if columns is None:
        features = [col for col in range(len(table.header)) if col not in labels and not _is_index_or_empty(table, col)]
    else:
        features = [table.find(column) for column in columns]
    features = [position for position in features if position not in ignored]
    if not features:
        raise table.header_error(f"no column is left for the features, of {table.header}. Is separator= needed?")

    seen: dict[str, int] = {}
    for position in features + labels:
        name = table.header[position]
        if not name:
            raise table.header_error(f"column {position} has no name. Give it one, or pass ignore=[{position}].")
        if seen.get(name) == position:
            raise BadArgument(f"the column {name!r} is named twice in label= and columns=.")
        if name in seen:
            raise table.duplicate_error(sorted([seen[name], position]))
        seen[name] = position
    return features, labels


def _is_index_or_empty(table: Table, position: int) -> bool:
    """Whether a column is unnamed, and either empty or a row index as pandas and R write it."""
    if table.header[position]:
        return False
    texts = table.texts(position)
    return not any(texts) or any(texts == list(map(str, range(first, first + len(texts)))) for first in (0, 1))


def fit_features(
    table: Table,
    columns: Mapping[int, Sequence[str]],
    categorical: set[int],
    dates: set[int],
    options: CellOptions,
    limit: int = MAX_CATEGORIES,
) -> list[Preprocessing]:
    """Return each feature's name, and its categories if it has any. `fit_layout` goes on from their values."""
    fitted: list[Preprocessing] = []
    for position, texts in columns.items():
        name = table.header[position]
        if not any(texts):
            raise table.error(0, position, f"the whole column is missing. Pass ignore=[{name!r}].")
        if position in dates:
            fitted.append({"name": name, "date": []})
            continue
        if position not in categorical and _is_numeric(texts):
            fitted.append({"name": name})
            continue
        if position not in categorical:
            texts = unify_spellings(texts) if options.merge_spellings else texts
            _check_categories(table, position, texts, f"Pass ignore=[{name!r}]", limit)
        fitted.append({"name": name, "categories": _sort_categories(set(texts) - {""})})
    return fitted


def fit_layout(
    fitted: Preprocessing, values: NDArray[np.float64], labels: NDArray[Any] | None, options: FeatureOptions
) -> None:
    """Decide which features each column gives. `with_statistics` completes them, and may be repeated on fewer rows."""
    for column, cells in zip(fitted["columns"], values.T, strict=True):
        known = cells[~np.isnan(cells)]
        if fitted["missing"] == "indicate" and len(known) < len(cells):
            column["gaps"] = True
        if "date" in column:
            column["date"] = date_parts(known)
        elif "categories" in column:
            if options.max_categories is not None and len(column["categories"]) > options.max_categories:
                column["frequent"] = _most_frequent(known, options.max_categories)
        elif options.scaling == "robust":
            low, high = float(known.min()), float(known.max())
            if np.float32(low) < np.float32(high) and np.all((known == low) | (known == high)):
                column["flag"] = [low, high]
    if options.scaling == "robust":
        fitted["scaling"] = "robust"
    if any("frequent" in column for column in fitted["columns"]):
        fitted["averaged"] = fitted["label"][:_MAX_AVERAGED]
        if labels is not None and (classes := fitted.get("classes")):
            ids = [1] if len(classes) == 2 else _most_frequent(labels, _MAX_AVERAGED)
            fitted["averaged"] = [classes[index] for index in ids]


def _most_frequent(codes: NDArray[Any], count: int) -> list[int]:
    return sorted(np.argsort(-np.bincount(codes.astype(np.intp)), kind="stable")[:count].tolist())


def fit_classes(
    table: Table, columns: Mapping[int, Sequence[str]], categorical: set[int], task: Task | None, options: CellOptions
) -> list[str] | None:
    """Return the label's classes, or None for regression."""
    if task not in (None, "classification", "regression"):
        raise BadArgument(f"task must be 'classification' or 'regression', not {task!r:.80}.")
    if task == "classification" and len(columns) > 1:
        raise BadArgument(f"classification takes one label column, not {len(columns)}.")
    if task == "regression" or len(columns) != 1:
        return None
    [(position, texts)] = columns.items()
    if position in categorical:
        return _sort_categories(set(texts))
    if not _is_numeric(texts):
        texts = unify_spellings(texts) if options.merge_spellings else texts
        _check_categories(table, position, texts, "Choose another label")
        return _sort_categories(set(texts))

    values = read_column(table, position, texts, options.decimal)
    if task is None and not _are_class_ids(table, position, np.unique(values)):
        return None
    _check_categories(table, position, texts, "Pass task='regression', with a loss such as mean_squared_error")
    # 1 and 1.0 are one class, under the spelling that comes first.
    spellings: dict[object, str] = {}
    for text in dict.fromkeys(texts):
        value = exact_value(text)
        spellings.setdefault(text if value is None else value, text)
    value_of = dict(zip(texts, values.tolist(), strict=True))
    return sorted(spellings.values(), key=lambda text: (value_of[text], text))


def fit_notation(table: Table, columns: Mapping[int, Sequence[str]], decimal: str | None) -> Preprocessing:
    """Return the units and decimal marks of numeric columns, for those that show any."""
    fitted: Preprocessing = {}
    if units := {table.header[col]: unit for col in columns if (unit := strip_units(table, col, columns[col])[1])}:
        fitted["units"] = units
    if marks := decimal_marks(table, columns, decimal):
        fitted["decimals"] = {table.header[position]: mark for position, mark in marks.items()}
        fitted["separator"] = table.visible_separator
    return fitted


def _are_class_ids(table: Table, position: int, distinct: NDArray[np.float64]) -> bool:
    """Whether numeric labels are already the ids 0 to k-1. Raise if they could be classes or amounts."""
    if np.any(distinct % 1):
        return False
    if np.array_equal(distinct, np.arange(len(distinct))):
        return True
    if len(distinct) > FEW_VALUES:
        return False
    shown = ", ".join(f"{value:.0f}" for value in distinct[:5]) + (", ..." if len(distinct) > 5 else "")
    raise table.error(
        0, position, f"the labels {shown} may be classes or amounts. Pass task='classification' or task='regression'."
    )


def _is_numeric(texts: Sequence[str]) -> bool:
    """Whether at least half the cells, or half the distinct values, are numbers."""
    sample = texts[:: max(1, len(texts) // 2000)]
    counts = Counter(filter(None, sample)) or Counter(filter(None, texts))
    numeric = [count for text, count in counts.items() if is_amount(text)]
    return 2 * sum(numeric) >= counts.total() or (len(numeric) > 1 and 2 * len(numeric) >= len(counts))


def _check_categories(table: Table, position: int, texts: Sequence[str], fix: str, limit: int = MAX_CATEGORIES) -> None:
    distinct = set(texts) - {""}
    row = next(row for row, text in enumerate(texts) if text)
    keep = f"or pass categorical=[{table.header[position]!r}] if they are categories."
    if len(distinct) > limit or len(distinct) > max(FEW_VALUES, 0.9 * len(texts)):
        problem = f"{len(distinct):,} different values in {len(texts):,} rows, such as {texts[row]!r:.60}"
        kind = "ids or amounts, not categories"
        if are_dates(distinct):
            kind = f"dates. To use them as features, pass dates=[{table.header[position]!r}]"
        raise table.error(row, position, f"{problem}, look like {kind}. {fix}, {keep}")
    if not spelling_variants(list(distinct)):  # quicker than counting every cell
        return
    for text, first in spelling_variants(texts).items():
        raise table.error(
            texts.index(text),
            position,
            f"{text!r:.60} is nearly the same as {first!r:.60} on {table.unit} {table.lines[texts.index(first)]}. "
            f"Pass merge_spellings=True to read them as one, or categorical=[{table.header[position]!r}] "
            "to keep them apart.",
        )


def are_dates(texts: set[str]) -> bool:
    """Whether most of the texts look like dates."""
    sample = sorted(texts)[:: max(1, len(texts) // 200)]
    return 2 * sum(is_date(text) and not is_amount(text) for text in sample) > len(sample)


def _sort_categories(texts: set[str]) -> list[str]:
    """Sort numbers by value, followed by words by code point."""
    values = {text: exact_value(text) for text in texts}
    return sorted(texts, key=lambda text: (values[text] is None, values[text] or 0, text))
