"""Works out what kind of answers a classifier gives, for all the metrics that score one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fei.errors import BadArgument, BadInput, ShapeNotAgree
from fei.graph.core import require
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.graph.validation import check_number
from fei.metrics.base import Metric
from fei.metrics.output_analysis import OutputInfo

# Probabilities that were normalized in float32 can be this far from where they belong.
_ROUNDING = 1e-3


@dataclass(frozen=True, kw_only=True)
class Classifier(Metric):
    """Predictions either choose among the classes on their last axis, or are each a yes or no of their own.

    `multilabel` says which, for labels in the predictions' shape. `from_logits` says whether predictions are logits or
    probabilities. Both follow the graph by default.
    """

    from_logits: bool | None = None
    multilabel: bool | None = None

    def among_classes(self, scores: Array, labels: Array) -> Any:
        """The totals for scores of (rows, classes). The labels are ids of (rows,), or distributions."""
        raise NotImplementedError

    def yes_or_no(self, scores: Array, labels: Array, counts: Array) -> Any:
        """The totals for scores, labels from 0 to 1 and a mask of those that count, all in one shape."""
        raise ShapeNotAgree(f"{self.title} needs several classes to choose among.", location=user_line())

    def applies_to(self, info: OutputInfo) -> bool:
        return info.multilabel is not None

    def with_defaults(self, info: OutputInfo) -> Self:
        settled = object.__new__(type(self))  # This runs for every step, and dataclasses.replace is ten times slower.
        vars(settled).update(
            vars(self),
            from_logits=info.from_logits if self.from_logits is None else self.from_logits,
            multilabel=info.multilabel if self.multilabel is None else self.multilabel,
        )
        return settled

    def apply_mask(self, counts: Array, prediction: Array, label: Array) -> tuple[Array, Array]:
        if counts.shape != prediction.shape or prediction.dtype.kind in "iu":
            return super().apply_mask(counts, prediction, label)
        return prediction, np.ma.masked_array(label, ~counts)  # Leaving out single elements would lose the columns.

    def measure(self, prediction: Array, label: Array) -> Any:
        if label.shape == prediction.shape and self._is_yes_or_no(prediction):
            counts, label = ~np.ma.getmaskarray(label), np.ma.filled(label, 0)
            self._check_labels(label, (label >= -_ROUNDING) & (label <= 1 + _ROUNDING), "from 0 to 1")
            prediction = np.where(counts, prediction, np.zeros((), prediction.dtype))
            totals = self.yes_or_no(prediction, label, counts)
        else:
            labels = self._classes(prediction, label)
            totals = self.among_classes(prediction.reshape(-1, prediction.shape[-1]), labels)
        # Comparisons would turn NaN into an ordinary answer.
        return np.multiply(totals, np.nan) if not self.keeps_rows and np.isnan(prediction).any() else totals

    def _is_yes_or_no(self, prediction: Array) -> bool:
        return bool(self.multilabel) or prediction.dtype == bool or prediction.ndim < 2 or prediction.shape[-1] == 1

    def _classes(self, prediction: Array, label: Array) -> Array:
        classes = prediction.shape[-1] if prediction.ndim else 0
        if classes < 2 or label.shape not in (prediction.shape, prediction.shape[:-1]):
            message = f"{self.title} cannot compare the scores {prediction.shape} with the labels {label.shape}."
            raise ShapeNotAgree(f"{message} The classes must be on the last axis.", location=user_line())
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

    def _check_labels(self, labels: Array, is_good: Array, wanted: str) -> None:
        if not is_good.all():
            message = f"the labels of {self.title} must be {wanted}, not {labels[~is_good][0]}."
            raise BadInput(f"{message} To leave a value out, give ignore_label=.", location=user_line())

    def holds_logits(self, scores: Array, among_classes: bool) -> bool:
        """`from_logits`, checked. Where nothing says, scores of classes are logits unless they look otherwise."""
        if self.from_logits is None and (not among_classes or (scores.size and are_distributions(scores))):
            message = f"{self.title} cannot tell whether it is given logits or probabilities."
            raise BadArgument(f"{message} Give from_logits=True or from_logits=False.", location=user_line())
        is_logits = self.from_logits is None or bool(self.from_logits)
        if not is_logits and (outside := scores[(scores < -_ROUNDING) | (scores > 1 + _ROUNDING)]).size:
            message = f"{self.title} expects probabilities, but got {outside[0]}. For logits, give from_logits=True."
            raise BadInput(message, location=user_line())
        return is_logits


@dataclass(frozen=True, kw_only=True)
class Decisions(Classifier):
    """A yes is a prediction above `threshold`, in its own units: by default 0 for logits and 0.5 for probabilities."""

    threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None:
            check_number(self.threshold, "threshold")

    def _is_yes_or_no(self, prediction: Array) -> bool:
        return self.threshold is not None or super()._is_yes_or_no(prediction)

    def says_yes(self, scores: Array) -> Array:
        """Whether each score is above the threshold."""
        if self.threshold is not None:
            return scores > self.threshold
        return scores if scores.dtype == bool else scores > (0 if self.holds_logits(scores, False) else 0.5)

    def choices(self, scores: Array) -> Array:
        """The class that each row chooses."""
        require(self.threshold is None, "a threshold needs labels in the shape of the predictions, not class ids.")
        return as_ids(scores)


def are_distributions(rows: Array) -> bool:
    """Whether every row holds probabilities that add up to 1."""
    return bool((rows >= -_ROUNDING).all() and (abs(rows.sum(-1) - 1) < 10 * _ROUNDING).all())


def as_ids(labels: Array) -> Array:
    """Class ids, from ids or from a row of numbers for each."""
    return labels if labels.ndim == 1 else labels.argmax(-1)
