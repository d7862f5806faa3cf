"""Metrics for classifiers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fei.graph.core import require
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.metrics.base import METRICS
from fei.metrics.prediction_kind import Classifier, Decisions, as_ids

# A probability that was rounded to 0 counts as this much, so that one row cannot make a figure infinite.
_LEAST = 1e-12


@METRICS.register("accuracy")
@dataclass(frozen=True, kw_only=True)
class Accuracy(Decisions):
    """The fraction of right answers. An answer is the class with the largest score, a yes or no, or an integer."""

    default_name = "accuracy"

    def measure(self, prediction: Array, label: Array) -> Any:
        if prediction.dtype.kind in "iu" and prediction.shape == label.shape and self.threshold is None:
            return np.count_nonzero(prediction == label), label.size
        return super().measure(prediction, label)

    def among_classes(self, scores: Array, labels: Array) -> Any:
        return np.count_nonzero(self.choices(scores) == as_ids(labels)), len(scores)

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        return np.count_nonzero((self.says_yes(scores) == (labels > 0.5)) & counts), np.count_nonzero(counts)


@METRICS.register("top_k")
@dataclass(frozen=True)
class TopK(Classifier):
    """The fraction of rows whose label is among the `k` largest scores. Ties go to the lower class, as in argmax."""

    k: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.k, "k", 1)

    @property
    def title(self) -> str:
        return f"top_{self.k}_accuracy"

    def among_classes(self, scores: Array, labels: Array) -> Any:
        ids = as_ids(labels)[:, None]
        own = np.take_along_axis(scores, ids, -1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < ids))
        return np.count_nonzero(ahead.sum(-1) < self.k), len(scores)


def _log_softmax(scores: Array) -> Array:
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def _surprise(probabilities: Array) -> Array:
    result: Array = -np.log(np.maximum(probabilities, _LEAST, dtype=np.float64))
    return result


def _weighted_sum(values: Array, weights: Array) -> float:
    """A weight of 0 gives 0, even for an infinite value."""
    return float((np.where(weights > 0, values, 0) * weights).sum())


@METRICS.register("cross_entropy")
@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Classifier):
    """The mean of -log p(label), without the loss's smoothing or class weights."""

    default_name = "cross_entropy"

    def among_classes(self, scores: Array, labels: Array) -> Any:
        surprise = -_log_softmax(scores) if self.holds_logits(scores, True) else _surprise(scores)
        total = surprise[np.arange(len(labels)), labels].sum() if labels.ndim == 1 else _weighted_sum(surprise, labels)
        return total, len(scores)

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        scores, labels = scores[counts].astype(np.float64), labels[counts].astype(np.float64)
        if self.holds_logits(scores, False):
            yes, no = np.logaddexp(0, -scores), np.logaddexp(0, scores)
        else:
            yes, no = _surprise(scores), _surprise(1 - scores)
        return _weighted_sum(yes, labels) + _weighted_sum(no, 1 - labels), scores.size


@METRICS.register("perplexity")
@dataclass(frozen=True, kw_only=True)
class Perplexity(CrossEntropy):
    """e to the power of the cross entropy of all rows."""

    default_name = "perplexity"

    def result(self, totals: Any) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().result(totals)))


@METRICS.register("f1")
@dataclass(frozen=True)
class F1(Decisions):
    """The harmonic mean of precision and recall: of class 1, as a mean over classes, or of all classes pooled.

    `average` is by default "macro" for more than two classes, and "binary" otherwise, which pools a multilabel output.
    A class that is never a label and never predicted takes no part.
    """

    default_name = "f1"
    average: Literal["binary", "macro", "micro"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average not in (None, "binary", "macro", "micro"):
            require(False, f"average must be 'binary', 'macro' or 'micro', not {self.average!r:.80}.")

    def among_classes(self, scores: Array, labels: Array) -> Any:
        classes = scores.shape[1]
        require(self.average != "binary" or classes == 2, f"for {classes} classes, f1 needs 'macro' or 'micro'.")
        return self._by_class(self.choices(scores), as_ids(labels), classes)

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        said, truth = self.says_yes(scores) & counts, (labels > 0.5) & counts
        if scores.ndim < 2 or scores.shape[-1] == 1:
            return self._by_class(said[counts].astype(np.intp), truth[counts].astype(np.intp), 2)
        columns = scores.shape[-1] if self.average == "macro" else 1
        return [each.reshape(-1, columns).sum(0) for each in (said & truth, said, truth)]

    def _by_class(self, said: Array, truth: Array, classes: int) -> Array:
        """How often each class that takes part is found, is predicted, and is the label."""
        totals = np.array([np.bincount(each, minlength=classes) for each in (truth[said == truth], said, truth)])
        if self.average == "micro":
            totals = totals.sum(1, keepdims=True)
        return totals[:, 1:] if classes == 2 and self.average in (None, "binary") else totals

    def result(self, totals: Any) -> float:
        found, seen = totals[0], totals[1] + totals[2]
        return float(np.mean(2 * found[seen != 0] / seen[seen != 0])) if seen.any() else 0.0


@METRICS.register("auc")
@dataclass(frozen=True, kw_only=True)
class AUC(Classifier):
    """The area under the ROC curve: how often a yes outscores a no, where a tie is half.

    With several classes or columns, it is the mean over those that have both. Yes-or-no predictions with more than two
    axes, such as masks, are pooled. It keeps every score until the epoch ends.
    """

    default_name = "auc"

    @property
    def keeps_rows(self) -> bool:
        return True

    def among_classes(self, scores: Array, labels: Array) -> Any:
        # Logits of different rows compare only after the softmax.
        scores = _log_softmax(scores) if self.holds_logits(scores, True) else scores
        truth = as_ids(labels)[:, None] == np.arange(scores.shape[1])
        return self.yes_or_no(scores, truth, np.ones(scores.shape, bool))

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        columns = np.arange(scores.shape[1] if scores.ndim == 2 else 1, dtype=np.int32)
        return scores[counts], labels[counts] > 0.5, np.broadcast_to(columns, scores.shape or (1,))[counts]

    def result(self, totals: Any) -> float:
        scores, truth, columns = totals
        groups = np.split(np.argsort(columns, kind="stable"), np.bincount(columns).cumsum()[:-1])
        areas = [_area(scores[rows], truth[rows]) for rows in groups if truth[rows].any() and not truth[rows].all()]
        return float(np.mean(areas)) if areas and not np.isnan(scores).any() else float("nan")


def _area(scores: Array, truth: Array) -> float:
    yes, no = np.sort(scores[truth]), np.sort(scores[~truth])
    below, up_to = int(no.searchsorted(yes, "left").sum()), int(no.searchsorted(yes, "right").sum())
    return (below + up_to) / (2 * len(yes) * len(no))
