"""Regression metrics."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fei.errors import ShapeError
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.metrics.base import METRICS, Metric
from fei.metrics.output_analysis import OutputInfo


class _Regression(Metric):
    """Base class of metrics of the elementwise error."""

    def applies_to(self, info: OutputInfo) -> bool:
        return info.multilabel is None

    def _errors(self, prediction: Array, label: Array) -> Array:
        if prediction.shape != label.shape:
            message = f"{self.title} cannot compare the predictions {prediction.shape} with the labels {label.shape}."
            raise ShapeError(message, location=user_line())
        return np.asarray(np.subtract(prediction, label, dtype=np.float64))


@METRICS.register("mae")
@dataclass(frozen=True, kw_only=True)
class MAE(_Regression):
    """Mean absolute error: the mean of `abs(prediction - label)` over all elements.

    The prediction and the label have the same shape, apart from axes of size 1. The arguments are those of `Metric`.

    Example:
        >>> metric = fei.metrics.MAE()
        >>> totals = metric.measure(np.array([2.0, 4.0]), np.array([1.0, 1.0]))
        >>> round(metric.result(totals), 3)
        2.0
    """

    default_name = "mae"

    def measure(self, prediction: Array, label: Array) -> Any:
        return abs(self._errors(prediction, label)).sum(), label.size


@METRICS.register("mse")
@dataclass(frozen=True, kw_only=True)
class MSE(_Regression):
    """Mean squared error: the mean of `(prediction - label) ** 2` over all elements.

    The prediction and the label have the same shape, apart from axes of size 1. The arguments are those of `Metric`.

    Example:
        >>> metric = fei.metrics.MSE()
        >>> totals = metric.measure(np.array([2.0, 4.0]), np.array([1.0, 1.0]))
        >>> round(metric.result(totals), 3)
        5.0
    """

    default_name = "mse"

    def measure(self, prediction: Array, label: Array) -> Any:
        return np.square(self._errors(prediction, label)).sum(), label.size


@METRICS.register("rmse")
@dataclass(frozen=True, kw_only=True)
class RMSE(MSE):
    """Root mean squared error: the square root of the `MSE` of all samples.

    The prediction and the label have the same shape, apart from axes of size 1. The arguments are those of `Metric`.

    Example:
        >>> metric = fei.metrics.RMSE()
        >>> totals = metric.measure(np.array([2.0, 4.0]), np.array([1.0, 1.0]))
        >>> round(metric.result(totals), 3)
        2.236
    """

    default_name = "rmse"

    def result(self, totals: Any) -> float:
        return math.sqrt(super().result(totals))


def r_squared(errors: Array, labels: Array) -> Array:
    """The R² of each column of (samples, columns) arrays. It is NaN where the label is constant."""
    variances = np.where(np.ptp(labels, axis=0) == 0, np.nan, labels.var(0, dtype=np.float64))
    return np.asarray(1 - np.square(errors).mean(0) / variances)


@METRICS.register("r2")
@dataclass(frozen=True, kw_only=True)
class R2(_Regression):
    """The coefficient of determination: 1 minus the mean squared error over the label's variance.

    With several columns on the last axis, it is the mean of theirs. It is NaN if a label is constant. All samples are
    kept until the epoch ends. The shapes are those of `MSE`, and the arguments those of `Metric`.

    Example:
        >>> metric = fei.metrics.R2()
        >>> totals = metric.measure(np.array([1.0, 4.0]), np.array([0.0, 4.0]))
        >>> round(metric.result(totals), 3)
        0.875
    """

    default_name = "r2"

    @property
    def keeps_rows(self) -> bool:
        return True

    def measure(self, prediction: Array, label: Array) -> Any:
        columns = label.shape[-1] if label.ndim > 1 else 1
        return self._errors(prediction, label).reshape(-1, columns), label.reshape(-1, columns)

    def result(self, totals: Any) -> float:
        return float(r_squared(*totals).mean()) if len(totals[1]) else math.nan
