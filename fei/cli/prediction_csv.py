"""A model's outputs as the columns that a person reads: class names, probabilities and numbers."""

import csv
import io
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fei.cli.options import destination
from fei.errors import BadInput, ShapeNotAgree
from fei.filesystem import cannot_write, write_text
from fei.graph.types import Array
from fei.metrics.output_analysis import OutputInfo, analyze_outputs
from fei.terminal_text import printable
from fei.train.module import Module

Columns = list[tuple[str, list[str]]]  # each a header and its cells


def answers(module: Module, outputs: Mapping[str, Array], rows: int) -> Columns:
    """The first output that the loss scores gives `prediction`. Each other's columns start with its name."""
    heads = module.objective.heads if module.objective else analyze_outputs(module.outputs, None, {})
    names = [name for name, values in outputs.items() if values.shape[:1] == (rows,)]
    if not names:
        shapes = ", ".join(f"{name} is {values.shape}" for name, values in outputs.items())
        raise ShapeNotAgree(f"no output has one answer for each of the {rows} rows: {shapes}.")
    names.sort(key=lambda name: not heads[name].is_scored)
    columns: Columns = []
    for name in names:
        head, values, is_main = heads[name], outputs[name], name == names[0]
        if (broken := np.isnan(values).reshape(rows, -1).any(1)).any():
            raise BadInput(f"{name} is NaN for row {broken.argmax() + 1}. Check that row for NaN or huge values.")
        # The saved class names are those of the data's label, and say nothing of any other output.
        own_label = "label" if len(module.binding.inputs.labels) > 1 else head.label
        is_labelled = head.label == own_label if head.label else is_main or head.multilabel is not None
        found = _columns(values, head, (module.preprocessing or {}) if is_labelled else {})
        columns += found if is_main else [(f"{name}_{header}", cells) for header, cells in found]
    return columns


def _columns(values: Array, head: OutputInfo, steps: Mapping[str, Any]) -> Columns:
    classes = [str(each) for each in steps.get("classes") or steps.get("vocabulary") or ()]
    flat = values.reshape(len(values), -1)
    width, labels = flat.shape[1], steps.get("label") if steps.get("source") == "csv" else None
    names = labels if labels and len(labels) == width else [str(number) for number in range(width)]

    if values.dtype.kind != "f":  # the graph has chosen already, as with argmax
        cells = [_named(column, classes if head.label else []) for column in flat.T.astype(np.int64)]
        return _predictions(cells, names)
    if head.multilabel or (head.multilabel is None and head.from_logits is False and (width, len(classes)) == (1, 2)):
        return _yes_or_no(flat, head, classes, names)
    if head.multilabel is False or 1 < width == len(classes):
        return _among_classes(values, head, classes, is_text="vocabulary" in steps)
    return _predictions([_numbers(column) for column in flat.T], names)


def _among_classes(values: Array, head: OutputInfo, classes: list[str], is_text: bool) -> Columns:
    scores = np.moveaxis(values, head.transposed[-1] if head.transposed else head.class_axis, -1)
    if scores.shape[-1] == 1:  # a pooled image of (rows, classes, 1, 1), flattened on its way to the loss
        scores = scores.reshape(len(scores), -1)
    scores = scores.reshape(len(scores), -1, scores.shape[-1])
    if scores.shape[1] > 1 and not is_text:  # a class for each step or pixel
        steps = scores.argmax(-1).T
        return _predictions([_named(each, classes) for each in steps], [str(at) for at in range(len(steps))])
    scores = scores[:, -1]  # for a text, the character that comes next
    chances = _softmax(scores) if head.from_logits else scores
    kind = "score" if head.from_logits is None else "probability"
    names = _named(np.arange(scores.shape[1]), classes)
    each_class = [(f"{kind}_{name}", _numbers(column)) for name, column in zip(names, chances.T, strict=True)]
    return [("prediction", _named(scores.argmax(-1), classes)), *each_class]


def _yes_or_no(scores: Array, head: OutputInfo, classes: list[str], names: Sequence[str]) -> Columns:
    yes, no = (_sigmoid(scores), _sigmoid(-scores)) if head.from_logits else (scores, 1 - scores)
    chosen = scores > (0 if head.from_logits else 0.5)
    if scores.shape[1] == 1:
        pair = classes if len(classes) == 2 else ["0", "1"]
        both = [(f"probability_{name}", _numbers(each[:, 0])) for name, each in zip(pair, (no, yes), strict=True)]
        return [("prediction", _named(chosen[:, 0].astype(np.int64), pair)), *both]
    names = classes if len(classes) == scores.shape[1] else names
    listed = ["|".join(names[at] for at in np.flatnonzero(row).tolist()) for row in chosen]
    each_label = [(f"probability_{name}", _numbers(column)) for name, column in zip(names, yes.T, strict=True)]
    return [("prediction", listed), *each_label]


def _predictions(cells: list[list[str]], names: Sequence[str]) -> Columns:
    headers = ["prediction"] if len(cells) == 1 else [f"prediction_{name}" for name in names]
    return list(zip(headers, cells, strict=True))


def _named(ids: Array, classes: Sequence[str]) -> list[str]:
    """A model may have more units than the data has classes. Those must not pass for a class named by a number."""
    spare = "unit " if classes else ""
    return [classes[each] if 0 <= each < len(classes) else f"{spare}{each}" for each in ids.tolist()]


def _numbers(values: Array) -> list[str]:
    """The fewest digits that give each value back."""
    texts: list[str] = values.astype(str).tolist()
    return texts


def _softmax(logits: Array) -> Array:
    wide = logits.astype(np.float64)
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True), logits.dtype)


def _sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))), logits.dtype)


_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
# A signed number, or a sign alone, is no formula.
_HARMLESS = re.compile(r"[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)?")


def as_text(cell: str) -> str:
    """An apostrophe in front is how spreadsheets mark text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def write_csv(columns: Columns, out: Path | None) -> None:
    """To a file, whole or not at all, or else to the standard output. Both get UTF-8."""
    rows = zip(*(map(as_text, [header, *cells]) for header, cells in columns), strict=True)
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
