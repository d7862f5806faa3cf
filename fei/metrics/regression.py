"""Metrics of plain numbers: errors of a regression, summaries of any output, and a user's own function."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fei.errors import ShapeNotAgree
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
