"""Base classes of classification metrics, which distinguish multiclass from binary predictions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fei.errors import BadArgument, BadInput, ShapeError
from fei.graph.core import require
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.graph.validation import check_number
from fei.metrics.base import Metric
from fei.metrics.output_analysis import OutputInfo

_TOLERANCE = 1e-3  # for the rounding error of probabilities that were normalized in float32


@dataclass(frozen=True, kw_only=True)
class ClassificationMetric(Metric):
    """Base class of classification metrics. It also takes the arguments of `Metric`.

    A multiclass prediction has the shape (..., classes). Its labels are class ids of shape (...), or one-hot rows or
    distributions in the prediction's shape. A binary or multilabel prediction has any shape, and labels from 0 to 1
    in that shape.

    Args:
        from_logits: Whether predictions are logits or probabilities. The default is inferred from the graph.
        multilabel: Whether each element is a separate binary prediction, where the labels have the prediction's
            shape. The default is inferred from the graph.
    """

    from_logits: bool | None = None
    multilabel: bool | None = None

    def among_classes(self, scores: Array, labels: Array) -> Any:
        """Returns the totals of multiclass scores (N, classes), with class ids (N,) or distributions (N, classes)."""
        raise NotImplementedError

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        """Returns the totals of binary scores. `labels` (0 to 1) and the mask `counts` have the scores' shape."""
        raise ShapeError(f"{self.title} needs several classes to choose among.", location=user_line())

    def applies_to(self, info: OutputInfo) -> bool:
        return info.multilabel is not None

    def with_defaults(self, info: OutputInfo) -> Self:
        resolved = object.__new__(type(self))  # Runs at every step; dataclasses.replace is ten times slower.
        from_logits = info.from_logits if self.from_logits is None else self.from_logits
        multilabel = info.multilabel if self.multilabel is None else self.multilabel
        vars(resolved).update(vars(self), from_logits=from_logits, multilabel=multilabel)
        return resolved

    def apply_mask(self, mask: Array, prediction: Array, label: Array) -> tuple[Array, Array]:
        if mask.shape != prediction.shape or prediction.dtype.kind in "iu":
            return super().apply_mask(mask, prediction, label)
        return prediction, np.ma.masked_array(label, ~mask)  # Indexing by the mask would flatten the columns.

    def measure(self, prediction: Array, label: Array) -> Any:
        if label.shape == prediction.shape and self._is_binary(prediction):
            mask, label = ~np.ma.getmaskarray(label), np.ma.filled(label, 0)
            self._check_labels(label, (label >= -_TOLERANCE) & (label <= 1 + _TOLERANCE), "from 0 to 1")
            prediction = np.where(mask, prediction, np.zeros((), prediction.dtype))
            totals = self.yes_or_no(prediction, label, mask)
        else:
            labels = self._class_labels(prediction, label)
            totals = self.among_classes(prediction.reshape(-1, prediction.shape[-1]), labels)
        # Propagate NaN, which argmax and comparisons would hide.
        return np.multiply(totals, np.nan) if not self.keeps_rows and np.isnan(prediction).any() else totals

    def _is_binary(self, prediction: Array) -> bool:
        return bool(self.multilabel) or prediction.dtype == bool or prediction.ndim < 2 or prediction.shape[-1] == 1

    def _class_labels(self, prediction: Array, label: Array) -> Array:
        """Validates multiclass labels, and flattens them to ids (N,) or distributions (N, classes)."""
        classes = prediction.shape[-1] if prediction.ndim else 0
        if classes < 2 or label.shape not in (prediction.shape, prediction.shape[:-1]):
            message = f"{self.title} cannot compare the scores {prediction.shape} with the labels {label.shape}."
            raise ShapeError(f"{message} The classes must be on the last axis.", location=user_line())
        if label.shape != prediction.shape:
            ids = label.ravel()
            is_class = (ids >= 0) & (ids < classes)
            if ids.dtype.kind == "f":
                is_class &= np.floor(ids) == ids
            self._check_labels(ids, is_class, f"class ids from 0 to {classes - 1}")
            return ids.astype(np.intp, copy=False)
        if np.ma.isMaskedArray(label):
            message = f"{self.title} can leave out single labels only with class ids, or with multilabel=True."
            raise BadArgument(message, location=user_line())
        label = label.reshape(-1, classes)
        if not are_distributions(label):
            message = f"{self.title} takes labels in the scores' shape as one-hot, but a row does not add up to 1."
            raise BadInput(f"{message} If each is a yes or no of its own, give multilabel=True.", location=user_line())
        return label

    def _check_labels(self, labels: Array, is_valid: Array, expected: str) -> None:
        if not is_valid.all():
            message = f"the labels of {self.title} must be {expected}, not {labels[~is_valid][0]}."
            raise BadInput(f"{message} To leave a value out, give ignore_label=.", location=user_line())

    def holds_logits(self, scores: Array, among_classes: bool) -> bool:
        """Returns whether the scores are logits, after checking `from_logits` against them.

        If `from_logits` is unset, multiclass scores that are not distributions are logits. Other scores are an error.
        """
        if self.from_logits is None and (not among_classes or (scores.size and are_distributions(scores))):
            message = f"{self.title} cannot tell whether it is given logits or probabilities."
            raise BadArgument(f"{message} Give from_logits=True or from_logits=False.", location=user_line())
        is_logits = self.from_logits is None or bool(self.from_logits)
        if not is_logits and (outside := scores[(scores < -_TOLERANCE) | (scores > 1 + _TOLERANCE)]).size:
            message = f"{self.title} expects probabilities, but got {outside[0]}. For logits, give from_logits=True."
            raise BadInput(message, location=user_line())
        return is_logits


@dataclass(frozen=True, kw_only=True)
class ThresholdMetric(ClassificationMetric):
    """Base class of classification metrics that count hard decisions.

    Args:
        threshold: A binary prediction is positive above this value, in the prediction's units. The default is 0 for
            logits and 0.5 for probabilities.
    """

    threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None:
            check_number(self.threshold, "threshold")

    def _is_binary(self, prediction: Array) -> bool:
        return self.threshold is not None or super()._is_binary(prediction)

    def says_yes(self, scores: Array) -> Array:
        """Returns whether each score is above the threshold."""
        if self.threshold is not None:
            return scores > self.threshold
        return scores if scores.dtype == bool else scores > (0 if self.holds_logits(scores, False) else 0.5)

    def choices(self, scores: Array) -> Array:
        """Returns the predicted class of each sample."""
        require(self.threshold is None, "a threshold needs labels in the shape of the predictions, not class ids.")
        return as_ids(scores)


def are_distributions(rows: Array) -> bool:
    """Whether every row holds probabilities that add up to 1."""
    return bool((rows >= -_TOLERANCE).all() and (abs(rows.sum(-1) - 1) < 10 * _TOLERANCE).all())


def as_ids(labels: Array) -> Array:
    """Returns class ids (N,), given ids (N,) or per-class values (N, classes)."""
    return labels if labels.ndim == 1 else labels.argmax(-1)
