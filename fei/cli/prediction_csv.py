"""Formats a model's outputs as CSV columns of class names, probabilities and numbers, and writes them."""

import csv
import io
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fei.cli.options import destination
from fei.errors import BadInput, ShapeError
from fei.filesystem import cannot_write, write_text
from fei.graph.types import Array
from fei.metrics.output_analysis import OutputInfo
from fei.terminal_text import printable
from fei.train.answers import Answer, answers, class_names
from fei.train.module import Module

Columns = list[tuple[str, list[str]]]  # (header, cells) pairs

_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
# A signed number, or a sign alone, is no formula.
_HARMLESS = re.compile(r"[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)?")


def prediction_columns(module: Module, outputs: Mapping[str, Array], rows: int) -> Columns:
    """The columns for all outputs. The first that the loss uses gives `prediction`, and the others' are prefixed."""
    names = [name for name, values in outputs.items() if values.shape[:1] == (rows,)]
    if not names:
        shapes = ", ".join(f"{name} is {values.shape}" for name, values in outputs.items())
        raise ShapeError(f"no output has one answer for each of the {rows} rows: {shapes}.")
    columns: Columns = []
    for answer in answers(module, names):
        name, values = answer.name, outputs[answer.name]
        if (is_nan := np.isnan(values).reshape(rows, -1).any(1)).any():
            raise BadInput(f"{name} is NaN for row {is_nan.argmax() + 1}. Check that row for NaN or huge values.")
        prefix = f"{name}_" if columns else ""
        columns += [(prefix + header, cells) for header, cells in _columns(values, answer)]
    return columns


def _columns(values: Array, answer: Answer) -> Columns:
    flat, info = values.reshape(len(values), -1), answer.info
    width = flat.shape[1]
    if values.dtype.kind != "f":  # already class ids, as from argmax
        cells = [_class_names(column, answer.classes if info.label else []) for column in flat.T.astype(np.int64)]
        return _predictions(cells, answer.column_names(width))
    if answer.kind(width) == "multilabel":
        return _multilabel_columns(flat, info, answer.flag_names(width))
    if answer.kind(width) == "multiclass":
        return _multiclass_columns(values, info, answer.classes, is_text="vocabulary" in answer.preprocessing)
    return _predictions([_numbers(column) for column in flat.T], answer.column_names(width))


def _multiclass_columns(values: Array, info: OutputInfo, classes: list[str], is_text: bool) -> Columns:
    scores = np.moveaxis(values, info.transposed[-1] if info.transposed else info.class_axis, -1)
    if scores.shape[-1] == 1:  # a pooled image of (rows, classes, 1, 1), flattened on its way to the loss
        scores = scores.reshape(len(scores), -1)
    scores = scores.reshape(len(scores), -1, scores.shape[-1])
    if scores.shape[1] > 1 and not is_text:  # a class for each step or pixel
        steps = scores.argmax(-1).T
        return _predictions([_class_names(ids, classes) for ids in steps], [str(step) for step in range(len(steps))])
    scores = scores[:, -1]  # for a text, the character that comes next
    probabilities = _softmax(scores) if info.from_logits else scores
    kind = "score" if info.from_logits is None else "probability"
    names = _class_names(np.arange(scores.shape[1]), classes)
    per_class = [(f"{kind}_{name}", _numbers(column)) for name, column in zip(names, probabilities.T, strict=True)]
    return [("prediction", _class_names(scores.argmax(-1), classes)), *per_class]


def _multilabel_columns(scores: Array, info: OutputInfo, names: Sequence[str]) -> Columns:
    yes, no = (_sigmoid(scores), _sigmoid(-scores)) if info.from_logits else (scores, 1 - scores)
    chosen = scores > (0 if info.from_logits else 0.5)
    if scores.shape[1] == 1:
        both = [(f"probability_{name}", _numbers(values[:, 0])) for name, values in zip(names, (no, yes), strict=True)]
        return [("prediction", _class_names(chosen[:, 0].astype(np.int64), names)), *both]
    predicted = ["|".join(names[index] for index in np.flatnonzero(row).tolist()) for row in chosen]
    per_label = [(f"probability_{name}", _numbers(column)) for name, column in zip(names, yes.T, strict=True)]
    return [("prediction", predicted), *per_label]


def _predictions(cells: list[list[str]], names: Sequence[str]) -> Columns:
    headers = ["prediction"] if len(cells) == 1 else [f"prediction_{name}" for name in names]
    return list(zip(headers, cells, strict=True))


def _class_names(ids: Array, classes: Sequence[str]) -> list[str]:
    return class_names(ids.tolist(), classes)


def _numbers(values: Array) -> list[str]:
    """Format values with the fewest digits that round-trip."""
    texts: list[str] = values.astype(str).tolist()
    return texts


def _softmax(logits: Array) -> Array:
    wide = logits.astype(np.float64)
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True), logits.dtype)


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))), logits.dtype)


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def write_csv(columns: Columns, out: Path | None) -> None:
    """Write UTF-8 CSV atomically to a file, or to stdout if `out` is None."""
    rows = zip(*(map(escape_formula, [header, *cells]) for header, cells in columns), strict=True)
    text = "".join(map(_line, rows))
    if out is None and sys.stdout.isatty():
        sys.stdout.write(printable(text))
    elif out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        sys.stdout.writelines(text.splitlines(keepends=True))
    elif out.exists() and not out.is_file():  # a device or a pipe, which must not be replaced
        try:
            out.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(out, error) from None
    else:
        write_text(destination(out), text)


def _line(cells: tuple[str, ...]) -> str:
    # The writer quotes only the line breaks that its own line ending has.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(cells)
    return line.getvalue()[:-2] + "\n"
