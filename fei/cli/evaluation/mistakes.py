"""The rows that a model gets most wrong, with their cells, text or picture."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fei.cli.evaluation.predictions import Predictions
from fei.cli.evaluation.result import Evaluation
from fei.cli.evaluation.tables import number, shorten
from fei.cli.model_loading import input_renamer
from fei.cli.terminal import format_names
from fei.data.dataset import origin
from fei.data.sources.texts import TextDataset
from fei.data.tables.dataset import TableDataset
from fei.graph.types import Array
from fei.train.batches import prepare_batch

_COUNT = 20
_MAX_COLUMNS, _MAX_CELL, _MAX_TEXT = 40, 60, 600
_PICTURE_SIZE = (128, 128)


@dataclass(frozen=True)
class Mistake:
    """One row. `place` is its line or file, `cells` its (column, text) pairs, and `picture` a PNG."""

    label: str
    prediction: str
    place: str
    cells: list[tuple[str, str]]
    picture: bytes | None


def worst_mistakes(evaluation: Evaluation, found: Predictions) -> list[Mistake]:
    """The wrong answers with the largest loss, or the largest residuals, worst first."""
    if found.kind == "multiclass":
        loss = -found.values[np.arange(len(found.labels)), found.labels]
        is_wrong = found.values.argmax(1) != found.labels
    elif found.kind == "multilabel":
        loss = np.logaddexp(0, np.where(found.labels > 0.5, -found.values, found.values)).sum(1)
        is_wrong = ((found.values > 0) != (found.labels > 0.5)).any(1)
    else:  # each label in units of its own spread
        spread = found.labels.std(0)
        loss = np.square((found.labels - found.values) / np.where(spread > 0, spread, 1)).sum(1)
        is_wrong = loss > 0
    order = np.argsort(-loss, kind="stable")
    worst = []
    for index in order[is_wrong[order]][:_COUNT]:
        label, prediction = _answers(found, index)
        worst.append(Mistake(label, prediction, *_contents(evaluation, int(found.rows[index]))))
    return worst


def _answers(found: Predictions, index: int) -> tuple[str, str]:
    label, values, names = found.labels[index], found.values[index], np.array(found.names, object)
    if found.kind == "multiclass":
        return names[label], f"{names[values.argmax()]} ({np.exp(values.max()):.0%})"
    if found.kind == "multilabel":
        return format_names(names[label > 0.5].tolist()) or "none", format_names(names[values > 0].tolist()) or "none"
    return format_names([number(x, 6) for x in label]), format_names([number(x, 6) for x in values])


def _contents(evaluation: Evaluation, row: int) -> tuple[str, list[tuple[str, str]], bytes | None]:
    source, rows = origin(evaluation.dataset)
    if isinstance(source, TableDataset | TextDataset):
        table, fitted = source.table.take(rows[row : row + 1]), source.preprocessing
        cells = list(zip(table.header, map(str, table.rows[0]), strict=True))
        if isinstance(source, TextDataset):
            cells = [(name, shorten(cells[table.find(name)][1], _MAX_TEXT)) for name in fitted["text"]]
        else:
            cells = [(name, shorten(text, _MAX_CELL)) for name, text in cells if name not in fitted["label"]]
        return f"{table.unit} {table.lines[0]}", cells[:_MAX_COLUMNS], None
    module, names = evaluation.module, evaluation.dataset.row_names
    inputs, batch = module.binding.inputs, next(evaluation.dataset.in_order().select([row]).batches())
    picture = _picture(prepare_batch(inputs, batch, input_renamer(module))[inputs.data[0]][0], module.preprocessing)
    return names[row] if names else f"index {rows[row]}", [], picture


def _picture(pixels: Array, preprocessing: dict[str, Array] | None) -> bytes | None:
    """A small PNG of a model's input, if that is an image of (channels, height, width)."""
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        return None
    pixels, settings = np.moveaxis(pixels, 0, -1).astype(np.float64), preprocessing or {}
    pixels = pixels * settings.get("std", 1) + settings.get("mean", 0)
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)  # a transform may have left the range of 0 to 1
    levels = np.rint((pixels - low) / (high - low) * 255).astype(np.uint8)
    image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    image.thumbnail(_PICTURE_SIZE)
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()
