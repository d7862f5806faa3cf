"""Infers how to read a table: the label column, the task, the columns to ignore, and missing-value handling."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fei.cli.terminal import pluralize
from fei.data.tables.category_normalization import spelling_variants, unify_spellings
from fei.data.tables.csv_parser import parse_csv
from fei.data.tables.fit import FEW_VALUES, MAX_CATEGORIES, Task, are_dates
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.number_parsing import is_amount, read_numbers
from fei.data.tables.table import Column, Table, name_key

_LABEL_NAMES = ("label", "target", "class", "outcome", "species", "survived", "churn", "diagnosis", "saleprice")
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|row|unnamed: \d+)|.*[a-z](Id|ID)")
LAYOUT = ("separator", "header", "skip_lines", "skip_last", "encoding")


@dataclass
class InferredArguments:
    """Arguments for `fei.data.csv`, with the reasons for those that were inferred."""

    arguments: dict[str, Any]
    reasons: dict[str, list[str]] = field(default_factory=dict)

    def choose(self, key: str, value: object, reason: str) -> None:
        """Set an argument, unless the user gave it."""
        if key not in self.arguments:
            self.arguments[key], self.reasons[key] = value, [reason]

    def add(self, key: str, column: Column, reason: str) -> None:
        """Append a column to a list argument, such as `ignore`."""
        self.arguments[key] = [*as_list(self.arguments.get(key)), column]
        shown = f"Column {column}" if isinstance(column, int) else f"{column!r:.40}"
        self.reasons.setdefault(key, []).append(f"{shown} {reason}")


def infer_csv_arguments(path: Path, label: str | None, task: Task | None, options: dict[str, Any]) -> InferredArguments:
    """Infer the arguments that the user did not give."""
    layout = {key: options[key] for key in LAYOUT if key in options}
    table = parse_csv(path, **layout, expected=[label] if label else [])
    words = options.get("missing_values")
    cleaning = CellOptions(missing_values=None if words is None else [str(word) for word in words])
    texts = [cleaning.texts(table, position) for position in range(len(table.header))]
    ignore = as_list(options.get("ignore"))
    ignored = {index for column in ignore for index in table.matches(str(column)) or [table.find(column)]}
    usable = [index for index, name in enumerate(table.header) if index not in ignored and (name or any(texts[index]))]
    if len(usable) < 2:
        raise table.header_error(f"a label and a feature need two columns, but there is only {table.header}.")

    inferred = InferredArguments({})
    if label is None:
        label_index, reason = guess_label(table, texts, usable)
        inferred.choose(
            "label", column_key(table, label_index), f"A guess, since {reason}. Choose another with --label."
        )
    else:
        label_index = table.find(int(label) if label.isdecimal() else label)
        inferred.arguments["label"] = column_key(table, label_index)
    if task is None:
        inferred.choose("task", *guess_task(table, label_index, texts[label_index], options.get("decimal")))
    else:
        inferred.arguments["task"] = task
    inferred.arguments |= options

    categorical = {table.find(column) for column in as_list(options.get("categorical"))}
    features = [index for index in usable if index != label_index]
    drops_rows = "" in texts[label_index]
    for index in [index for index in features if index not in categorical]:
        if verdict := _classify_column(table, index, texts[index], drops_rows, len(features) == 1):
            inferred.add(verdict[0], column_key(table, index), verdict[1])
            if verdict[0] == "ignore":
                features.remove(index)
            else:
                categorical.add(index)
    mergeable = {index: texts[index] for index in [*features, label_index] if index not in categorical}
    handle_spellings(inferred, table, mergeable)
    handle_missing(inferred, [texts[index] for index in features], texts[label_index])
    return inferred


def as_list(columns: Any) -> list[Column]:
    return columns if isinstance(columns, list) else [] if columns is None else [columns]


def column_key(table: Table, position: int) -> Column:
    """A column's name, or its position if the name is empty, duplicated or unprintable."""
    name = table.header[position]
    return name if name and name.isprintable() and table.header.count(name) == 1 else position


def guess_label(table: Table, texts: list[list[str]], usable: list[int], names: Sequence[str] = ()) -> tuple[int, str]:
    """The position of the label, and the reason. `names` are further usual names for one."""
    for name in (*_LABEL_NAMES, *names):
        if named := [index for index in usable if name_key(table.header[index]) == name]:
            return named[0], "it is named like a label"
    candidates = [
        index for index in usable if len(set(texts[index]) - {""}) > 1 and not is_useless(table, index, texts[index])
    ]
    last = (candidates or usable)[-1]
    return last, "it is the last column" if last == usable[-1] else "it is the last column that could be one"


def is_useless(table: Table, position: int, texts: list[str]) -> bool:
    """Whether a column can be neither a label nor an ordinary feature."""
    verdict = _classify_column(table, position, texts, drops_rows=True, is_last=False)
    return verdict is not None and verdict[0] == "ignore"


def guess_task(table: Table, position: int, texts: list[str], decimal: str | None) -> tuple[Task, str]:
    """The task for one label column, and the reason."""
    distinct = set(texts) - {""}
    other = "Or give --task"
    if 2 * sum(map(is_amount, distinct)) <= len(distinct) or (
        len(distinct) <= FEW_VALUES and not all(map(is_amount, distinct))
    ):
        return "classification", "The label holds text."
    numbers = read_numbers(table, {position: texts}, decimal)[position].tolist()
    values = {number for number, text in zip(numbers, texts, strict=True) if text}
    are_integers = all(value % 1 == 0 for value in values)
    are_ids = values == set(range(len(values))) and name_key(table.header[position]) in ("label", "class")
    if are_integers and (len(values) <= FEW_VALUES or are_ids) and 2 * len(values) <= len(texts):
        return "classification", f"A guess, since it has only {len(values)} whole numbers. {other} regression."
    return "regression", f"A guess, since it has {len(values):,} different numbers. {other} classification."


def _classify_column(
    table: Table, position: int, texts: list[str], drops_rows: bool, is_last: bool
) -> tuple[str, str] | None:
    """The list for a column ("ignore" or "categorical") and the reason, or None for an ordinary feature."""
    name, filled = table.header[position], [text for text in texts if text]
    distinct = set(filled)
    words = {text for text in distinct if not is_amount(text)}
    if not filled:
        return "ignore", "is empty."
    if not name:
        return "ignore", "has no name."
    if is_last:
        return None
    if drops_rows and 2 * len(filled) < len(texts):
        return "ignore", "is mostly empty."
    counts_rows = any(all(text == str(row + first) for row, text in enumerate(texts)) for first in (0, 1))
    is_unique = len(distinct) == len(filled)
    if _ID_NAME.fullmatch(name) and all(word.isalnum() for word in distinct - words):
        if is_unique or len(distinct) > max(FEW_VALUES, len(texts) / 10):
            return "ignore", "looks like an id."
        if not words and len(distinct) <= MAX_CATEGORIES:
            return "categorical", "holds ids that repeat, not amounts."
    if counts_rows and len(texts) > FEW_VALUES:
        return "ignore", "only counts the rows."
    if not words:
        return None
    if are_dates(distinct):
        return "ignore", "holds dates. To use them, add a column of years or days."
    is_varied = len(set(unify_spellings(filled))) > min(MAX_CATEGORIES, max(FEW_VALUES, len(texts) / 4))
    # A few words among numbers are typos or missing-value markers. The reader's error explains both fixes.
    if len(words) <= 3 and len(distinct) > FEW_VALUES:
        return None
    if is_varied or (is_unique and len(words) > 5):
        return "ignore", f"has {len(distinct):,} different texts, such as {min(words)!r:.30}: too many for categories."
    if words != distinct:
        return "categorical", f"mixes numbers with words such as {min(words)!r:.30}."
    return None


def handle_spellings(inferred: InferredArguments, table: Table, columns: dict[int, list[str]]) -> None:
    reasons = [
        f"In {table.header[index]!r:.30}, {text!r:.30} is read as {canonical!r:.30}."
        for index, texts in columns.items()
        for text, canonical in list(spelling_variants(texts).items())[:1]
    ]
    if reasons:
        advice = "List a column in categorical to keep them apart."
        inferred.choose("merge_spellings", True, " ".join([*reasons, advice]))


def handle_missing(inferred: InferredArguments, features: list[list[str]], labels: list[str]) -> None:
    if lost := labels.count(""):
        inferred.choose("drop_unlabelled", True, f"A label cannot be filled in, so {pluralize(lost, 'row')} will go.")
    if gaps := sum(texts.count("") for texts in features):
        reason = f"This fills {pluralize(gaps, 'gap')} with the column's mean, or with no category."
        inferred.choose("missing", "mean", reason)
