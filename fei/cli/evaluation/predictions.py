"""Scores a module, and keeps each row's prediction and label from the same pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from fei.cli.model_loading import input_renamer
from fei.data.chat_format import predicts_tokens
from fei.data.dataset import Dataset, stored_labels
from fei.graph.types import Array
from fei.metrics import Metric
from fei.metrics.prediction_kind import are_distributions
from fei.train.answers import Answer, answers, class_names
from fei.train.batches import prepare_batch
from fei.train.module import Module

Kind = Literal["multilabel", "multiclass", "numbers"]

_MIN_PROBABILITY = 1e-12  # as in `CrossEntropy`


@dataclass(frozen=True)
class Predictions:
    """A model's answers on N labelled rows.

    Attributes:
        kind: What the model predicts. One score for yes or no is held as two classes.
        names: The names of the K classes, labels or numbers.
        values: (N, K): log-probabilities of classes, logits of labels, or numbers.
        labels: Class ids (N,), or else (N, K).
        rows: The index of each row in the dataset. Rows that the loss skips are left out.
        baseline: (K,): the training labels' shares or means, in the form of `values`.
    """

    kind: Kind
    names: list[str]
    values: Array
    labels: Array
    rows: Array
    baseline: Array


@dataclass(frozen=True, kw_only=True)
class _Recorder(Metric):
    """Keeps the batches as any metric sees them: aligned, and with the loss's mask. None marks one of another form."""

    batches: list[tuple[Array, Array] | None] = field(default_factory=list)
    masks: list[Array] = field(default_factory=list)

    def apply_mask(self, mask: Array, prediction: Array, label: Array) -> tuple[Array, Array]:
        by_row = mask.reshape(len(mask), -1)
        self.masks.append(by_row[:, 0])
        if (by_row != by_row[:, :1]).any():  # only a part of some row counts
            self.batches.append(None)
        return prediction, label

    def measure(self, prediction: Array, label: Array) -> Any:
        is_plain = prediction.dtype.kind == "f" and prediction.ndim in (1, 2)
        is_plain = is_plain and label.shape in (prediction.shape, prediction.shape[:1])
        self.batches.append((prediction.reshape(len(label), -1).copy(), label.copy()) if is_plain else None)
        return 0, 0


def main_answer(module: Module) -> Answer | None:
    """The output that predicts the module's one label. Language models have none."""
    preprocessing = module.preprocessing or {}
    if (
        len(module.binding.inputs.labels) != 1
        or predicts_tokens(preprocessing)
        or preprocessing.get("source") == "text"
    ):
        return None
    answer = answers(module, module.outputs)[0]
    return answer if answer.info.is_scored or len(module.outputs) == 1 else None


def score(
    module: Module, dataset: Dataset, metrics: Sequence[Metric], train: Dataset
) -> tuple[dict[str, float], Predictions | None]:
    """The scores, and the predictions if each row has one plain label. The baseline is fitted to `train`."""
    if (answer := main_answer(module)) is None:
        return module.score(dataset, metrics, make_binding=input_renamer(module)), None
    recorder = _Recorder(output=answer.name, name="recorded rows")
    scores = module.score(dataset, [*metrics, recorder], make_binding=input_renamer(module))
    del scores["recorded rows"]
    batches = [batch for batch in recorder.batches if batch is not None]
    if len(batches) < len(recorder.batches) or len({values.shape[1] for values, _ in batches}) > 1:
        return scores, None
    values, labels = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    if len(values) != dataset.rows:
        return scores, None
    rows = np.flatnonzero(np.concatenate(recorder.masks)) if recorder.masks else np.arange(dataset.rows)
    if answer.info.target is not None and not _is_same_label(labels, _labels(module, dataset)):
        return scores, None  # the loss changes the label's units, so the training labels give no baseline
    return scores, _predictions(answer, values[rows].astype(np.float64), labels[rows], rows, _labels(module, train))


def _is_same_label(target: Array, label: Array) -> bool:
    is_one_hot = target.ndim == 2 and label.size == len(target) < target.size
    return np.array_equal((target.argmax(1) if is_one_hot else target).ravel(), label.ravel())


def _labels(module: Module, dataset: Dataset) -> Array:
    """The labels of all rows. Where the source holds them in memory, no image is decoded."""
    inputs, rename = module.binding.inputs, input_renamer(module)
    held = stored_labels(dataset)
    parts: list[Array] = []
    for batch in dataset.in_order().rebatch(256 if held is None else 16).batches():
        parts.append(np.array(prepare_batch(inputs, batch, rename)[inputs.labels[0]]))
        # The first batch shows whether the model is fed the source's own labels.
        if held is not None and len(parts) == 1 and np.array_equal(held[:16].ravel(), parts[0].ravel()):
            return held
    return np.concatenate(parts)


def _predictions(answer: Answer, values: Array, labels: Array, rows: Array, seen: Array) -> Predictions | None:
    width, seen = values.shape[1], seen.reshape(len(seen), -1)
    if answer.info.ignore_label is not None:
        seen = seen[(seen != answer.info.ignore_label).all(1)]
    if not len(rows) or not len(seen) or not np.isfinite(values).all():
        return None
    kind, is_logits = answer.kind(width), answer.info.from_logits
    if kind == "multiclass":
        ids, seen = (x.argmax(1) if x.size > len(x) else x.ravel().astype(np.intp) for x in (labels, seen))
        if min(ids.min(), seen.min()) < 0 or max(ids.max(), seen.max()) >= width:
            return None
        is_logits = not are_distributions(values) if is_logits is None else is_logits
        values = values if is_logits else _log(values)
        values -= np.logaddexp.reduce(values, axis=1, keepdims=True)
        shares = np.bincount(seen, minlength=width) / len(seen)
        return Predictions(kind, class_names(range(width), answer.classes), values, ids, rows, _log(shares))
    if labels.size != values.size or seen.shape[1] != width:
        return None
    labels = labels.reshape(values.shape).astype(np.float64)
    if kind == "numbers":
        if answer.classes or not (answer.info.is_scored or answer.preprocessing.get("label")):
            return None  # under a hand-written loss, the output may be a score of any kind
        return Predictions(kind, answer.column_names(width), values, labels, rows, seen.mean(0, dtype=np.float64))
    logits, shares = values if is_logits else _log(values) - _log(1 - values), (seen > 0.5).mean(0)
    if width > 1:
        return Predictions(kind, answer.flag_names(width), logits, labels, rows, _log(shares) - _log(1 - shares))
    both, ids = -np.logaddexp(0, logits * [1, -1]), (labels[:, 0] > 0.5).astype(np.intp)
    return Predictions("multiclass", answer.flag_names(1), both, ids, rows, _log(np.append(1 - shares, shares)))


def _log(probabilities: Array) -> Array:
    return np.asarray(np.log(np.maximum(probabilities, _MIN_PROBABILITY)))
