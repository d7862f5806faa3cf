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
