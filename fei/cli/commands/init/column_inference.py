"""Infers how to read a table: the label column, the task, the kind of each column, and missing-value handling."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

from fei.cli.terminal import pluralize
from fei.data.tables.category_normalization import spelling_variants, unify_spellings
from fei.data.tables.dates import is_date
from fei.data.tables.files import read_table
from fei.data.tables.fit import FEW_VALUES, MAX_CATEGORIES, Task, are_dates
from fei.data.tables.layout import Layout
from fei.data.tables.missing_values import MISSING_VALUES, CellOptions
from fei.data.tables.number_parsing import is_amount, plain_numbers, read_column
from fei.data.tables.sources import as_columns, missing_markers
from fei.data.tables.table import Column, Table, name_key
from fei.data.tables.text_column import JOINT, TextColumn

_LABEL_NAMES = ("label", "target", "class", "outcome", "species", "survived", "churn", "diagnosis", "saleprice")
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|row|unnamed: \d+)|.*[a-z](Id|ID)")
_POSTCODE_NAME = re.compile(r"(.*[\W_])?(zip|zip.?code|post(al)?.?code|plz|fips)", re.IGNORECASE)
_SHORT_CODE = re.compile(r"(?!(TRUE|FALSE|YES)$)[A-Z]{2,5}")
_INFINITIES = {sign + word for sign in ("", "-") for word in ("inf", "Inf", "Infinity")}
_LEADING_ZERO = re.compile(rf"{JOINT}0\d")
_ONE_HOT = 64
ENCODING = ("dates", "keep_na", "scaling", "max_categories")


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
        self.arguments[key] = [*as_columns(self.arguments.get(key)), column]
        shown = f"Column {column}" if isinstance(column, int) else f"{column!r:.40}"
        self.reasons.setdefault(key, []).append(f"{shown} {reason}")


def infer_csv_arguments(path: Path, label: str | None, task: Task | None, options: dict[str, Any]) -> InferredArguments:
    """Infer the arguments that the user did not give."""
    table = read_with_options(path, options, [label] if label else [])
    cleaning = CellOptions(missing_values=missing_markers(options.get("missing_values")))
    texts = [cleaning.texts(table, position) for position in range(len(table.header))]
    ignored = table.find_all(as_columns(options.get("ignore")))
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
    features = [index for index in usable if index != label_index]
    kept = InferredArguments({key: options[key] for key in ("keep_na", "missing_values") if key in options})
    notes = _handle_markers(kept, table, cleaning, texts, features, label_index)

    categorical, dates = (
        {table.find(name) for name in as_columns(options.get(key))} for key in ("categorical", "dates")
    )
    code = None if task == "regression" else _code_with_zeros(set(texts[label_index]) - {""})
    if task is not None:
        inferred.arguments["task"] = task
    elif code:
        inferred.choose("task", "classification", f"The label holds codes such as {code!r:.30}.")
    else:
        inferred.choose("task", *guess_task(table, label_index, texts[label_index], options.get("decimal")))
    inferred.arguments |= options | kept.arguments
    inferred.reasons |= kept.reasons
    if code and label_index not in categorical:
        inferred.add("categorical", column_key(table, label_index), f"holds codes such as {code!r:.30}, not amounts.")
        categorical.add(label_index)

    labelled = list(map(bool, texts[label_index]))
    amounts = {index for index in features if _are_amounts(table.header[index], texts[index], labelled)}
    for index in [index for index in features if index not in categorical | dates | amounts]:
        # Only the rows with a label are trained on, but it takes all rows to see that a column counts them.
        cells = texts[index] if all(labelled) or _counts_rows(texts[index]) else list(compress(texts[index], labelled))
        if verdict := _classify_column(table, index, cells, len(features) == 1):
            inferred.add(verdict[0], column_key(table, index), verdict[1])
            if verdict[0] == "ignore":
                features.remove(index)
            else:
                (dates if verdict[0] == "dates" else categorical).add(index)
    mergeable = {
        index: texts[index] for index in [*features, label_index] if index not in categorical | dates | amounts
    }
    handle_spellings(inferred, table, mergeable)
    handle_missing(inferred, texts[label_index])
    _choose_encoding(inferred, sum(texts[index].count("") for index in features))
    for index, note in notes.items():
        if (key := "drop_unlabelled" if index == label_index else "missing") in inferred.arguments and (
            index == label_index or index in features
        ):
            inferred.reasons.setdefault(key, []).append(note)
    return inferred


def _choose_encoding(inferred: InferredArguments, gaps: int) -> None:
    if inferred.arguments.get("standardize", True):
        inferred.choose("scaling", "robust", "By the median and the quartiles, and bounded against outliers.")
    inferred.choose("max_categories", _ONE_HOT, "A column with more also gives the label's mean in each category.")
    filled = f"This fills {pluralize(gaps, 'gap')} with the median or no category, and tells the model where."
    inferred.choose("missing", "indicate", filled if gaps else "There are none. Any in new rows will give a warning.")
    inferred.choose("unknown", "warn", "They get an answer, and a warning that counts them.")


def _handle_markers(
    inferred: InferredArguments,
    table: Table,
    cleaning: CellOptions,
    texts: list[TextColumn],
    features: list[int],
    label: int,
) -> dict[int, str]:
    """Decide which of NA, inf and . mark gaps, and renew `texts`. Return notes on the NA that may be a value."""
    used = [*features, label]
    with_na = [
        index for index in used if "NA" in table.stripped(index) and "NA" not in texts[index] and any(texts[index])
    ]
    values = {index: set(texts[index]) - {""} for index in with_na if plain_numbers(texts[index]) is None}
    worded = [index for index in values if not all(is_amount(text) or is_date(text) for text in values[index])]
    # NA among numbers shows that the file marks its gaps so, as R does.
    if len(worded) == len(with_na) and not inferred.arguments:
        for index in [index for index in worded if all(map(_SHORT_CODE.fullmatch, values[index]))]:
            reason = f"has NA among codes such as {min(values[index])!r}, so it is read as one of them, not as a gap."
            inferred.add("keep_na", column_key(table, index), reason)
    kept = frozenset(table.find(column) for column in as_columns(inferred.arguments.get("keep_na")))
    markers = {text for index in used for text in _INFINITIES if text in texts[index]}
    # SAS and Stata write a gap among numbers or dates as a period.
    dotted = [texts[index].blanked({"."}) for index in used if "." in texts[index]]
    others = (set(cells) - {""} for cells in dotted if plain_numbers(cells) is None)
    markers |= {"."} if dotted and all(all(map(is_amount, rest)) or _all_dates(rest) for rest in others) else set()
    if markers and "missing_values" not in inferred.arguments:
        reason = f"Also read as a gap: {', '.join(map(repr, sorted(markers)))}."
        inferred.choose("missing_values", [*MISSING_VALUES, *sorted(markers)], reason)
        cleaning = replace(cleaning, missing_values=inferred.arguments["missing_values"])
    for index in [index for index in used if index in kept or any(text in texts[index] for text in markers)]:
        texts[index] = replace(cleaning, keep_na=kept).texts(table, index)

    def note(columns: list[int]) -> str:
        names = [column_key(table, index) for index in columns]
        return (
            f"The text NA in {', '.join(map(repr, names))} is read as missing. If it is a value, give keep_na={names}."
        )

    lost = [index for index in worded if index not in kept and index != label]
    return ({lost[0]: note(lost)} if lost else {}) | ({label: note([label])} if label in {*worded} - kept else {})


def read_with_options(
    path: Path,
    options: Mapping[str, Any],
    expected: Sequence[str],
    has_prose: bool = False,
    max_rows: int | None = None,
) -> Table:
    """Read a table with those of the user's options that describe its file."""
    layout = {key: options[key] for key in ("header", "skip_lines", "skip_last") if key in options}
    file = {key: options[key] for key in ("separator", "encoding", "sheet") if key in options}
    return read_table(path, Layout(**layout, expected=expected, max_rows=max_rows), **file, has_prose=has_prose)


def column_key(table: Table, position: int) -> Column:
    """A column's name, or its position if the name is empty, duplicated or unprintable."""
    name = table.header[position]
    return name if name and name.isprintable() and table.header.count(name) == 1 else position


def guess_label(table: Table, texts: list[TextColumn], usable: list[int], names: Sequence[str] = ()) -> tuple[int, str]:
    """The position of the label, and the reason. `names` are further usual names for one."""
    for name in (*_LABEL_NAMES, *names):
        if named := [index for index in usable if name_key(table.header[index]) == name]:
            return named[0], "it is named like a label"
    varied = (index for index in reversed(usable) if len(set(texts[index]) - {""}) > 1)
    last = next((index for index in varied if not is_useless(table, index, texts[index])), usable[-1])
    return last, "it is the last column" if last == usable[-1] else "it is the last column that could be one"


def is_useless(table: Table, position: int, texts: Sequence[str]) -> bool:
    """Whether a column is too empty or too varied to be a label, or holds dates."""
    if _are_amounts(table.header[position], TextColumn.of(texts), [True] * len(texts)):
        return 2 * texts.count("") > len(texts)
    verdict = _classify_column(table, position, texts, is_last=False)
    distinct = set(texts) - {""}
    is_named = _ID_NAME.fullmatch(table.header[position]) and len(distinct) > max(FEW_VALUES, len(texts) / 10)
    is_varied = len(distinct) > min(MAX_CATEGORIES, max(FEW_VALUES, len(texts) / 4))
    if verdict and (verdict[0] != "categorical" or is_named):
        return True
    return 2 * texts.count("") > len(texts) or (is_varied and sum(not is_amount(text) for text in distinct) > 3)


def guess_task(table: Table, position: int, texts: Sequence[str], decimal: str | None) -> tuple[Task, str]:
    """The task for one label column, and the reason."""
    distinct = set(texts) - {""}
    other = "Or give --task"
    if 2 * sum(map(is_amount, distinct)) <= len(distinct) or (
        len(distinct) <= FEW_VALUES and not all(map(is_amount, distinct))
    ):
        return "classification", "The label holds text."
    numbers = read_column(table, position, texts, decimal).tolist()
    values = {number for number, text in zip(numbers, texts, strict=True) if text}
    are_integers = all(value % 1 == 0 for value in values)
    are_ids = values == set(range(len(values))) and name_key(table.header[position]) in ("label", "class")
    if are_integers and (len(values) <= FEW_VALUES or are_ids) and 2 * len(values) <= len(texts):
        return "classification", f"A guess, since it has only {len(values)} whole numbers. {other} regression."
    return "regression", f"A guess, since it has {len(values):,} different numbers. {other} classification."


def _are_amounts(name: str, texts: TextColumn, labelled: list[bool]) -> bool:
    """Whether a column is plainly one of numbers, which spares a long one the look at each of its distinct texts."""
    if not name or "date" in name.lower() or _ID_NAME.fullmatch(name) or _POSTCODE_NAME.fullmatch(name):
        return False
    if not texts.symbols and (_counts_rows(texts) or any(_LEADING_ZERO.search(JOINT + part) for part in texts.blocks)):
        return False
    return any(compress(texts, labelled)) and any(plain_numbers(texts, mark) is not None for mark in ".,")


def _classify_column(table: Table, position: int, texts: Sequence[str], is_last: bool) -> tuple[str, str] | None:
    """The list for a column ("ignore", "categorical" or "dates") and the reason, or None for an ordinary feature."""
    name, filled = table.header[position], [text for text in texts if text]
    distinct = set(filled)
    words = {text for text in distinct if not is_amount(text)}
    if not filled:
        return "ignore", "is empty."
    if not name:
        return "ignore", "has no name."
    # 20240131 is a date only under a name that says so.
    if ((words and are_dates(distinct)) or "date" in name.lower()) and _all_dates(distinct):
        return "dates", f"holds dates or times such as {filled[0]!r:.40}."
    is_unique = len(distinct) == len(filled)
    is_nearly_unique = len(distinct) > max(FEW_VALUES, 0.8 * len(filled))
    if code := _code_with_zeros(distinct) or (not words and _POSTCODE_NAME.fullmatch(name) and filled[0]):
        if is_nearly_unique and not is_last:
            return "ignore", f"holds codes such as {code!r:.30}, nearly all different."
        return "categorical", f"holds codes such as {code!r:.30}, not amounts."
    if is_last:
        return None
    if _ID_NAME.fullmatch(name) and all(word.isalnum() for word in distinct - words):
        if is_unique or is_nearly_unique:
            return "ignore", "looks like an id."
        if not words:
            return "categorical", "holds ids that repeat, not amounts."
    if len(texts) > FEW_VALUES and _counts_rows(texts):
        return "ignore", "only counts the rows."
    if not words:
        return None
    # A few words among numbers are typos or missing-value markers. The reader's error explains both fixes.
    if len(words) <= 3 and len(distinct) > FEW_VALUES:
        return None
    if (is_nearly_unique and len(set(unify_spellings(filled))) > FEW_VALUES) or (is_unique and len(words) > 5):
        return "ignore", f"has {len(distinct):,} different texts, such as {min(words)!r:.30}: too many for categories."
    if are_dates(distinct):
        odd = min(text for text in distinct if not is_date(text))
        return "categorical", f"mixes dates with texts such as {odd!r:.30}."
    if words != distinct:
        return "categorical", f"mixes numbers with words such as {min(words)!r:.30}."
    return None


def _all_dates(distinct: set[str]) -> bool:
    """Whether all texts are dates, but for a few among many, which the reader's error then names."""
    sample = sorted(distinct)[:: max(1, len(distinct) // 1000)]
    return sum(not is_date(text) for text in sample) <= (3 if len(sample) > FEW_VALUES else 0)


def _code_with_zeros(distinct: set[str]) -> str | None:
    """A code such as 007, if all the texts are digits."""
    if not all(map(str.isdecimal, distinct)):
        return None
    return min((text for text in distinct if len(text) > 1 and text[0] == "0"), default=None)


def _counts_rows(texts: Sequence[str]) -> bool:
    return any(all(text == str(row + first) for row, text in enumerate(texts)) for first in (0, 1))


def handle_spellings(inferred: InferredArguments, table: Table, columns: Mapping[int, Sequence[str]]) -> None:
    reasons = [
        f"In {table.header[index]!r:.30}, {text!r:.30} is read as {canonical!r:.30}."
        for index, texts in columns.items()
        for text, canonical in list(spelling_variants(texts).items())[:1]
    ]
    if reasons:
        advice = "List a column in categorical to keep them apart."
        inferred.choose("merge_spellings", True, " ".join([*reasons, advice]))


def handle_missing(inferred: InferredArguments, labels: Sequence[str]) -> None:
    if lost := labels.count(""):
        inferred.choose("drop_unlabelled", True, f"A label cannot be filled in, so {pluralize(lost, 'row')} will go.")
