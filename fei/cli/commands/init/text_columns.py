"""Infers how to read a table of texts: the text column or pair, the label columns and the task."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fei.cli.commands.init import column_inference as columns
from fei.cli.commands.init.column_inference import InferredArguments
from fei.cli.terminal import format_names
from fei.data.tables import json_lines
from fei.data.tables.fit import FEW_VALUES, are_dates
from fei.data.tables.labels import DELIMITERS, FLAGS, LabelTask
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.sources import as_columns, missing_markers
from fei.data.tables.table import Table, name_key
from fei.data.tables.text_column import TextColumn
from fei.errors import DataError

_LABEL_NAMES = ("labels", "tags", "stars", "rating", "sentiment", "topic", "category", "intent", "score")
_TEXT_NAMES = ("text", "sentence", "review", "comment", "content", "body", "message")
_SENTENCE = 4  # words, on average. Names and addresses have fewer.
_FIRST_ROWS = 20_000  # that are searched for sentences
_SAMPLE = 2000  # rows that a column's lengths are measured on


def infer_text_arguments(
    path: Path, text: Sequence[str], label: Sequence[str], task: LabelTask | None, options: dict[str, Any]
) -> InferredArguments:
    """Infer the arguments of `fei.data.texts` that the user did not give."""
    table, cells, usable = _read(path, [*text, *label], options)
    texts, labels = _find(table, text), _find(table, label)
    inferred, words = InferredArguments({}), [_mean_words(column) for column in cells]
    ranked = sorted((index for index in usable if index not in labels), key=lambda index: -words[index])
    texts = texts or [_guess_text(table, ranked, words)]
    if not (others := [index for index in usable if index not in texts]):
        raise table.header_error(f"a text and a label need two columns, but there is only {table.header}.")
    reasons = {}
    if not label:
        labels, reason = _guess_labels(table, cells, others)
        reasons["label"] = f"A guess, since {reason}. Choose another with --label."
    if not text:
        second = [index for index in ranked if index not in texts + labels and _are_sentences(cells[index])][:1]
        reason = "both hold sentences" if second else f"it has {words[texts[0]]:.0f} words a row"
        texts, reasons["text"] = sorted(texts + second), f"A guess, since {reason}. Choose another with --text."
    for key, positions in (("text", texts), ("label", labels)):
        names = [columns.column_key(table, position) for position in positions]
        inferred.arguments[key] = names[0] if len(names) == 1 else names
    inferred.reasons |= {key: [reason] for key, reason in reasons.items()}
    inferred.arguments |= ({"task": task} if task else {}) | {key: options[key] for key in options if key != "ignore"}
    if not task:
        inferred.choose("task", *_guess_task(table, cells, labels, options.get("decimal")))
    if inferred.arguments["task"] == "classification":
        columns.handle_spellings(inferred, table, {index: cells[index] for index in labels})
    if inferred.arguments["task"] != "multilabel" or len(labels) > 1:  # in a list, a gap means none of the classes
        columns.handle_missing(inferred, [min(row) for row in zip(*(cells[i] for i in labels), strict=True)])
    return inferred


def infer_plain_text(path: Path, text: Sequence[str], options: dict[str, Any]) -> InferredArguments:
    """Infer the arguments of `fei.data.texts` for a language model, which needs no label."""
    table, cells, usable = _read(path, text, options)
    words = [_mean_words(column) for column in cells]
    texts = _find(table, text) or [_guess_text(table, sorted(usable, key=lambda index: -words[index]), words)]
    names, inferred = [columns.column_key(table, position) for position in texts], InferredArguments({})
    reason = "The model learns to continue it. To classify it instead, give --label."
    if not text and len(usable) > 1:
        reason = f"A guess. Choose another with --text. {reason}"
    inferred.choose("text", names[0] if len(names) == 1 else names, reason)
    inferred.arguments |= {key: options[key] for key in options if key != "ignore"}
    return inferred


def _guess_text(table: Table, ranked: list[int], words: list[float]) -> int:
    named = [index for index in ranked if name_key(table.header[index]) in _TEXT_NAMES and words[index]]
    if not (texts := named or [index for index in ranked if words[index] >= 2]):
        found = f"none of its columns holds sentences: {format_names(table.header)}"
        raise DataError(f"--from needs text in {table.origin}, but {found}. Name one with --text, or leave out --from.")
    return texts[0]


def find_sentences(path: Path, label: Sequence[str], options: dict[str, Any]) -> tuple[str | None, bool]:
    """The name of a column of sentences if there is one, and whether the table has other features beside its label."""
    table, cells, usable = _read(path, label, options, _FIRST_ROWS)
    labels = _find(table, label)
    features = [index for index in usable if index not in labels]
    others = [index for index in features if not columns.is_useless(table, index, cells[index])]
    has_others = len(others) > (0 if labels else 1)
    least = _SENTENCE + 1 if has_others else 2
    words = {index: _mean_words(cells[index]) for index in features if index not in others}
    longest = max(words, key=lambda index: words[index], default=None)
    return table.header[longest] if longest is not None and words[longest] >= least else None, has_others


def _read(
    path: Path, expected: Sequence[str], options: Mapping[str, Any], max_rows: int | None = None
) -> tuple[Table, list[TextColumn], list[int]]:
    """The table, each column's cells with "" for a gap, and the columns that are neither ignored nor empty."""
    if path.suffix.lower() in json_lines.SUFFIXES:
        table = json_lines.parse_json_lines(path, options.get("encoding"))
    else:
        table = columns.read_with_options(path, options, expected, has_prose=True, max_rows=max_rows)
    cleaning = CellOptions(missing_values=missing_markers(options.get("missing_values")))
    cells = [cleaning.texts(table, position) for position in range(len(table.header))]
    ignored = table.find_all(as_columns(options.get("ignore")))
    return table, cells, [index for index, column in enumerate(cells) if index not in ignored and any(column)]


def _find(table: Table, written: Sequence[str]) -> list[int]:
    """The positions of columns, which are given one by one or with commas between them."""
    names = [name for item in written for name in ([item] if table.matches(item) else item.split(","))]
    return [table.find(int(name) if name.isdecimal() else name) for name in names]


def _mean_words(cells: Sequence[str]) -> float:
    """The mean number of words in a row, or 0 for dates and lists. Scripts with no spaces count two letters as one."""
    sample = cells[:: -(-len(cells) // _SAMPLE) or 1]
    filled = set(sample) - {""}
    if not filled or are_dates(filled) or all(cell.startswith("[") and cell.endswith("]") for cell in filled):
        return 0
    return statistics.fmean(
        max(sum(any(map(str.isalpha, word)) for word in cell.split()), sum(letter > "\u0e00" for letter in cell) / 2)
        for cell in sample
    )


def _are_sentences(cells: Sequence[str]) -> bool:
    return _mean_words(cells) >= _SENTENCE and len(set(cells)) > min(len(cells) / 2, max(FEW_VALUES, len(cells) / 10))


def _are_flags(cells: Sequence[str]) -> bool:
    return {cell.lower() for cell in set(cells)} <= {"", *FLAGS}


def _guess_labels(table: Table, cells: list[TextColumn], usable: list[int]) -> tuple[list[int], str]:
    position, reason = columns.guess_label(table, cells, usable, _LABEL_NAMES)
    flags = [index for index in usable if _are_flags(cells[index])]
    if len(flags) > 1 and position in flags and "named" not in reason:
        return flags, "each of these columns is a yes or a no"
    return [position], reason


def _guess_task(table: Table, cells: list[TextColumn], labels: list[int], decimal: str | None) -> tuple[LabelTask, str]:
    if len(labels) > 1:
        if all(_are_flags(cells[index]) for index in labels):
            return "multilabel", "Each column says whether a row has that class."
        return "regression", "Several columns that are not a yes or a no must be numbers."
    distinct = set(cells[labels[0]]) - {""}
    if distinct and all(cell.startswith("[") and cell.endswith("]") for cell in distinct):
        return "multilabel", "The label holds lists."
    task, reason = columns.guess_task(table, labels[0], cells[labels[0]], decimal)
    for mark in DELIMITERS if task == "classification" else "":
        # A name that occurs in several cells is a class. Commas also occur inside names, so there it must stand alone.
        counts = Counter(part for cell in distinct for part in {part.strip() for part in cell.split(mark)})
        shared = {part for part, count in counts.items() if count > 1 and (mark != "," or part in distinct)}
        cell = min((cell for cell in distinct if mark in cell), default="")
        if shared and any(map(str.isalpha, cell)):
            return "multilabel", f"A guess, since {cell!r:.40} lists classes. Or give --task classification."
    return task, reason
