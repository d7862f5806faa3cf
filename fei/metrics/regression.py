"""Metrics of plain numbers: errors of a regression, summaries of any output, and a user's own function."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fei.errors import BadArgument, ShapeNotAgree
from fei.graph.core import require
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.metrics.base import METRICS, Metric
from fei.metrics.output_analysis import OutputInfo


class _Regression(Metric):
    def applies_to(self, info: OutputInfo) -> bool:
        return info.multilabel is None

    def _errors(self, prediction: Array, label: Array) -> Array:
        if prediction.shape != label.shape:
            message = f"{self.title} cannot compare the predictions {prediction.shape} with the labels {label.shape}."
            raise ShapeNotAgree(message, location=user_line())
        errors: Array = np.subtract(prediction, label, dtype=np.float64)
        return errors


@METRICS.register("mae")
@dataclass(frozen=True, kw_only=True)
class MAE(_Regression):
    """The mean of |prediction - label| over all elements."""

    default_name = "mae"

    def measure(self, prediction: Array, label: Array) -> Any:
        return abs(self._errors(prediction, label)).sum(), label.size


@METRICS.register("mse")
@dataclass(frozen=True, kw_only=True)
class MSE(_Regression):
    """The mean of (prediction - label)² over all elements."""

    default_name = "mse"

    def measure(self, prediction: Array, label: Array) -> Any:
        return np.square(self._errors(prediction, label)).sum(), label.size


@METRICS.register("rmse")
@dataclass(frozen=True, kw_only=True)
class RMSE(MSE):
    """The root of the mean squared error of all rows."""

    default_name = "rmse"

    def result(self, totals: Any) -> float:
        return math.sqrt(super().result(totals))


@METRICS.register("mean")
@dataclass(frozen=True, kw_only=True)
class Mean(Metric):
    """The mean of an output's elements. A scalar, such as one term of a loss, is weighted by its batch's rows."""

    default_name, needs_label = "mean", False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label is not None or self.ignore_label is not None:
            require(False, f"{self.title} uses no label. To choose rows, give output= a function of (batch, outputs).")

    def measure(self, prediction: Array, label: Array) -> Any:
        return prediction.sum(dtype=np.float64), prediction.size


@METRICS.register("norm")
@dataclass(frozen=True, kw_only=True)
class Norm(Mean):
    """The mean over rows of each row's Euclidean length."""

    default_name = "norm"

    def measure(self, prediction: Array, label: Array) -> Any:
        squares = np.square(prediction, dtype=np.float64).sum(tuple(range(1, prediction.ndim)))
        return np.sqrt(squares).sum(), len(prediction)


@METRICS.register("custom")
@dataclass(frozen=True)
class Custom(Metric):
    """`function(prediction, label)` gives a number, an array to average, or a pair of a sum and a count.

    It is called on all the rows together, so any formula is exact. `per_batch` calls it on each batch instead, which
    keeps no rows in memory. A single number is then taken as a mean over the batch's rows.
    """

    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    per_batch: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            require(False, f"Custom needs a function of (prediction, label), not {self.function!r:.80}.")

    @property
    def title(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "custom"

    @property
    def keeps_rows(self) -> bool:
        return not self.per_batch

    def measure(self, prediction: Array, label: Array) -> Any:
        rows = np.atleast_1d(prediction), np.atleast_1d(label)
        return self._totals(*rows) if self.per_batch else rows

    def result(self, totals: Any) -> float:
        return super().result(totals if self.per_batch else self._totals(*totals))

    def _totals(self, prediction: Array, label: Array) -> tuple[float, float]:
        if not len(prediction):
            return 0, 0
        value = self.function(prediction, label)
        if isinstance(value, tuple) and len(value) == 2:
            return float(value[0]), float(value[1])
        if (values := np.asarray(value)).dtype.kind not in "fiub":
            message = f"{self.title} must return a number, an array or (sum, count), not {value!r:.80}."
            raise BadArgument(message, location=user_line())
        if values.ndim:
            return float(values.sum(dtype=np.float64)), values.size
        return float(values) * len(prediction), len(prediction)
