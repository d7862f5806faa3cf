"""Classification metrics."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fei.graph.core import require
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.metrics.base import METRICS
from fei.metrics.prediction_kind import ClassificationMetric, ThresholdMetric, as_ids

_MIN_PROBABILITY = 1e-12  # keeps the log finite where a probability was rounded to 0


@METRICS.register("accuracy")
@dataclass(frozen=True, kw_only=True)
class Accuracy(ThresholdMetric):
    """The fraction of correct predictions.

    The predicted label is the class with the largest score, a thresholded score, or an integer output itself.
    Multiclass predictions are (..., classes), with class ids (...) or one-hot labels. Binary and multilabel
    predictions have their labels' shape. The arguments of `Metric` also apply.

    Args:
        from_logits: Whether predictions are logits or probabilities. The default is inferred from the graph.
        multilabel: Whether each element is a separate binary prediction. The default is inferred from the graph.
        threshold: A binary prediction is positive above this. The default is 0 for logits and 0.5 for probabilities.

    Example:
        >>> metric = fei.metrics.Accuracy()
        >>> totals = metric.measure(np.array([[2.0, 1.0], [0.0, 3.0]]), np.array([0, 0]))
        >>> round(metric.result(totals), 3)
        0.5
    """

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
class TopK(ClassificationMetric):
    """Top-k accuracy: the fraction of samples whose label is among the `k` largest scores.

    Multiclass predictions are (..., classes), with class ids (...) or one-hot labels. Ties go to the lower
    class id, as in argmax. The arguments of `Metric` also apply.

    Args:
        k: The number of classes that count as correct. The metric is logged as `top_<k>_accuracy`.

    Example:
        >>> metric = fei.metrics.TopK(2)
        >>> totals = metric.measure(np.array([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]]), np.array([1, 2]))
        >>> round(metric.result(totals), 3)
        0.5
    """

    k: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.k, "k", 1)

    @property
    def title(self) -> str:
        return f"top_{self.k}_accuracy"

    def among_classes(self, scores: Array, labels: Array) -> Any:
        ids = as_ids(labels)[:, None]
        label_score = np.take_along_axis(scores, ids, -1)
        ranks_higher = (scores > label_score) | ((scores == label_score) & (np.arange(scores.shape[1]) < ids))
        return np.count_nonzero(ranks_higher.sum(-1) < self.k), len(scores)


def _log_softmax(scores: Array) -> Array:
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _negative_log(probabilities: Array) -> Array:
    return np.asarray(-np.log(np.maximum(probabilities, _MIN_PROBABILITY, dtype=np.float64)))


def _weighted_sum(values: Array, weights: Array) -> float:
    """Returns the weighted sum, where a weight of 0 contributes 0 even for an infinite value."""
    return float((np.where(weights > 0, values, 0) * weights).sum())


@METRICS.register("cross_entropy")
@dataclass(frozen=True, kw_only=True)
class CrossEntropy(ClassificationMetric):
    """The mean negative log-likelihood of the labels, without the loss's label smoothing or class weights.

    Multiclass predictions are (..., classes), with class ids (...) or one-hot labels. Binary and multilabel
    predictions have their labels' shape. The arguments of `Metric` also apply.

    Args:
        from_logits: Whether predictions are logits or probabilities. The default is inferred from the graph.
        multilabel: Whether each element is a separate binary prediction. The default is inferred from the graph.

    Example:
        >>> metric = fei.metrics.CrossEntropy(from_logits=False)
        >>> totals = metric.measure(np.array([[0.5, 0.5], [0.5, 0.5]]), np.array([0, 1]))
        >>> round(metric.result(totals), 3)
        0.693
    """

    default_name = "cross_entropy"

    def among_classes(self, scores: Array, labels: Array) -> Any:
        nll = -_log_softmax(scores) if self.holds_logits(scores, True) else _negative_log(scores)
        total = nll[np.arange(len(labels)), labels].sum() if labels.ndim == 1 else _weighted_sum(nll, labels)
        return total, len(scores)

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        scores, labels = scores[counts].astype(np.float64), labels[counts].astype(np.float64)
        if self.holds_logits(scores, False):
            positive, negative = np.logaddexp(0, -scores), np.logaddexp(0, scores)
        else:
            positive, negative = _negative_log(scores), _negative_log(1 - scores)
        return _weighted_sum(positive, labels) + _weighted_sum(negative, 1 - labels), scores.size


@METRICS.register("perplexity")
@dataclass(frozen=True, kw_only=True)
class Perplexity(CrossEntropy):
    """The exponential of the cross entropy of all samples. Its shapes and arguments are those of `CrossEntropy`.

    Example:
        >>> metric = fei.metrics.Perplexity(from_logits=False)
        >>> totals = metric.measure(np.array([[0.25, 0.75]]), np.array([0]))
        >>> round(metric.result(totals), 3)
        4.0
    """

    default_name = "perplexity"

    def result(self, totals: Any) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().result(totals)))


def _class_totals(predicted: Array, actual: Array, classes: int) -> Array:
    """Returns the true positives, predicted positives and actual positives of each class, as three rows."""
    correct = actual[predicted == actual]
    return np.array([np.bincount(ids, minlength=classes) for ids in (correct, predicted, actual)])


@METRICS.register("mcc")
@dataclass(frozen=True, kw_only=True)
class MCC(ThresholdMetric):
    """The Matthews correlation coefficient, from -1 to 1. It is 0 if the labels or the predictions are of one class.

    The columns of a multilabel output are pooled. The shapes and arguments are those of `Accuracy`.

    Example:
        >>> metric = fei.metrics.MCC(threshold=0.5)
        >>> totals = metric.measure(np.array([0.9, 0.8, 0.1]), np.array([1, 0, 0]))
        >>> round(metric.result(totals), 3)
        0.5
    """

    default_name = "mcc"

    def among_classes(self, scores: Array, labels: Array) -> Any:
        return _class_totals(self.choices(scores), as_ids(labels), scores.shape[1])

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        return _class_totals(self.says_yes(scores)[counts].astype(np.intp), (labels > 0.5)[counts].astype(np.intp), 2)

    def result(self, totals: Any) -> float:
        correct, predicted, actual = np.asarray(totals, np.float64)
        count = actual.sum()
        spread = np.sqrt((count**2 - predicted @ predicted) * (count**2 - actual @ actual))
        return float((correct.sum() * count - predicted @ actual) / spread) if spread else 0.0


@METRICS.register("f1")
@dataclass(frozen=True)
class F1(ThresholdMetric):
    """The F1 score: the harmonic mean of precision and recall.

    Multiclass predictions are (..., classes), with class ids (...) or one-hot labels. Binary and multilabel
    predictions have their labels' shape. The arguments of `Metric` also apply.

    Args:
        average: "binary" scores class 1, or pools the columns of a multilabel output. "macro" averages over the
            classes that occur as a label or a prediction. "micro" pools all classes. The default is "macro" for
            more than two classes, and "binary" otherwise.
        from_logits: Whether predictions are logits or probabilities. The default is inferred from the graph.
        multilabel: Whether each element is a separate binary prediction. The default is inferred from the graph.
        threshold: A binary prediction is positive above this. The default is 0 for logits and 0.5 for probabilities.

    Example:
        >>> metric = fei.metrics.F1(threshold=0.5)
        >>> totals = metric.measure(np.array([0.9, 0.8, 0.1]), np.array([1, 0, 0]))
        >>> round(metric.result(totals), 3)
        0.667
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
        return self._class_counts(self.choices(scores), as_ids(labels), classes)

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        predicted, actual = self.says_yes(scores) & counts, (labels > 0.5) & counts
        if scores.ndim < 2 or scores.shape[-1] == 1:
            return self._class_counts(predicted[counts].astype(np.intp), actual[counts].astype(np.intp), 2)
        columns = scores.shape[-1] if self.average == "macro" else 1
        return [mask.reshape(-1, columns).sum(0) for mask in (predicted & actual, predicted, actual)]

    def _class_counts(self, predicted: Array, actual: Array, classes: int) -> Array:
        totals = _class_totals(predicted, actual, classes)
        if self.average == "micro":
            totals = totals.sum(1, keepdims=True)
        return totals[:, 1:] if classes == 2 and self.average in (None, "binary") else totals

    def result(self, totals: Any) -> float:
        true_positives, denom = totals[0], totals[1] + totals[2]
        return float(np.mean(2 * true_positives[denom != 0] / denom[denom != 0])) if denom.any() else 0.0


@METRICS.register("auc")
@dataclass(frozen=True, kw_only=True)
class AUC(ClassificationMetric):
    """The area under the ROC curve: the probability that a positive outscores a negative, with ties as half.

    With several classes or columns, it is the one-vs-rest mean over those that have both positives and negatives.
    Binary predictions with more than two axes, such as masks, are pooled. All scores are kept until the epoch ends.
    Multiclass predictions are (..., classes), with class ids (...) or one-hot labels. Binary and multilabel
    predictions have their labels' shape. The arguments of `Metric` also apply.

    Args:
        from_logits: Whether predictions are logits or probabilities. The default is inferred from the graph.
        multilabel: Whether each element is a separate binary prediction. The default is inferred from the graph.

    Example:
        >>> metric = fei.metrics.AUC()
        >>> totals = metric.measure(np.array([0.9, 0.8, 0.7, 0.1]), np.array([1, 0, 1, 0]))
        >>> round(metric.result(totals), 3)
        0.75
    """

    default_name = "auc"

    @property
    def keeps_rows(self) -> bool:
        return True

    def among_classes(self, scores: Array, labels: Array) -> Any:
        # Logits of different samples are comparable only after normalization.
        scores = _log_softmax(scores) if self.holds_logits(scores, True) else scores
        actual = as_ids(labels)[:, None] == np.arange(scores.shape[1])
        return self.yes_or_no(scores, actual, np.ones(scores.shape, bool))

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        columns = np.arange(scores.shape[1] if scores.ndim == 2 else 1, dtype=np.int32)
        return scores[counts], labels[counts] > 0.5, np.broadcast_to(columns, scores.shape or (1,))[counts]

    def result(self, totals: Any) -> float:
        scores, actual, columns = totals
        groups = np.split(np.argsort(columns, kind="stable"), np.bincount(columns).cumsum()[:-1])
        areas = [_roc_area(scores[rows], actual[rows]) for rows in groups if 0 < actual[rows].sum() < len(rows)]
        return float(np.mean(areas)) if areas and not np.isnan(scores).any() else float("nan")


def _roc_area(scores: Array, actual: Array) -> float:
    """Returns the ROC area of one column, as the normalized Mann-Whitney U statistic."""
    positive, negative = np.sort(scores[actual]), np.sort(scores[~actual])
    below, up_to = (int(negative.searchsorted(positive, side).sum()) for side in ("left", "right"))
    return (below + up_to) / (2 * len(positive) * len(negative))
