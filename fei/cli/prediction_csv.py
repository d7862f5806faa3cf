"""Formats a model's outputs as CSV columns of class names, probabilities and numbers, and writes them."""

import csv
import io
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fei.cli.options import destination
from fei.errors import BadInput, ShapeError
from fei.filesystem import cannot_write, write_text
from fei.graph.types import Array
from fei.metrics.output_analysis import OutputInfo, analyze_outputs
from fei.terminal_text import printable
from fei.train.module import Module

Columns = list[tuple[str, list[str]]]  # (header, cells) pairs

_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
# A signed number, or a sign alone, is no formula.
_HARMLESS = re.compile(r"[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)?")


def prediction_columns(module: Module, outputs: Mapping[str, Array], rows: int) -> Columns:
    """The columns for all outputs. The first that the loss uses gives `prediction`, and the others' are prefixed."""
    infos = module.objective.output_infos if module.objective else analyze_outputs(module.outputs, None, {})
    names = [name for name, values in outputs.items() if values.shape[:1] == (rows,)]
    if not names:
        shapes = ", ".join(f"{name} is {values.shape}" for name, values in outputs.items())
        raise ShapeError(f"no output has one answer for each of the {rows} rows: {shapes}.")
    names.sort(key=lambda name: not infos[name].is_scored)
    columns: Columns = []
    for name in names:
        info, values, is_main = infos[name], outputs[name], name == names[0]
        if (is_nan := np.isnan(values).reshape(rows, -1).any(1)).any():
            raise BadInput(f"{name} is NaN for row {is_nan.argmax() + 1}. Check that row for NaN or huge values.")
        # The saved class names belong to the data's label, so they apply only to its output.
        data_label = "label" if len(module.binding.inputs.labels) > 1 else info.label
        is_labelled = info.label == data_label if info.label else is_main or info.multilabel is not None
        output_columns = _columns(values, info, (module.preprocessing or {}) if is_labelled else {})
        columns += output_columns if is_main else [(f"{name}_{header}", cells) for header, cells in output_columns]
    return columns


def _columns(values: Array, info: OutputInfo, preprocessing: Mapping[str, Any]) -> Columns:
    classes = [str(name) for name in preprocessing.get("classes") or preprocessing.get("vocabulary") or ()]
    flat = values.reshape(len(values), -1)
    width, labels = (
        flat.shape[1],
        preprocessing.get("label") if preprocessing.get("source") in ("csv", "texts") else None,
    )
    names = labels if labels and len(labels) == width else [str(index) for index in range(width)]

    if values.dtype.kind != "f":  # already class ids, as from argmax
        cells = [_class_names(column, classes if info.label else []) for column in flat.T.astype(np.int64)]
        return _predictions(cells, names)
    if info.multilabel or (info.multilabel is None and info.from_logits is False and (width, len(classes)) == (1, 2)):
        return _multilabel_columns(flat, info, classes, names)
    if info.multilabel is False or 1 < width == len(classes):
        return _multiclass_columns(values, info, classes, is_text="vocabulary" in preprocessing)
    return _predictions([_numbers(column) for column in flat.T], names)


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


def _multilabel_columns(scores: Array, info: OutputInfo, classes: list[str], names: Sequence[str]) -> Columns:
    yes, no = (_sigmoid(scores), _sigmoid(-scores)) if info.from_logits else (scores, 1 - scores)
    chosen = scores > (0 if info.from_logits else 0.5)
    if scores.shape[1] == 1:
        pair = classes if len(classes) == 2 else ["0", "1"]
        both = [(f"probability_{name}", _numbers(values[:, 0])) for name, values in zip(pair, (no, yes), strict=True)]
        return [("prediction", _class_names(chosen[:, 0].astype(np.int64), pair)), *both]
    names = classes if len(classes) == scores.shape[1] else names
    predicted = ["|".join(names[index] for index in np.flatnonzero(row).tolist()) for row in chosen]
    per_label = [(f"probability_{name}", _numbers(column)) for name, column in zip(names, yes.T, strict=True)]
    return [("prediction", predicted), *per_label]


def _predictions(cells: list[list[str]], names: Sequence[str]) -> Columns:
    headers = ["prediction"] if len(cells) == 1 else [f"prediction_{name}" for name in names]
    return list(zip(headers, cells, strict=True))


def _class_names(ids: Array, classes: Sequence[str]) -> list[str]:
    """Map class ids to names. An id with no class becomes "unit N", so it is not mistaken for a numeric name."""
    spare = "unit " if classes else ""
    return [classes[index] if 0 <= index < len(classes) else f"{spare}{index}" for index in ids.tolist()]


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
