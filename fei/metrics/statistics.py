"""Statistics of an output, which need no label."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fei.graph.core import require
from fei.graph.types import Array
from fei.metrics.base import METRICS, Metric


@METRICS.register("mean")
@dataclass(frozen=True, kw_only=True)
class Mean(Metric):
    """The mean of an output's elements.

    The output may have any shape. A scalar, such as one term of a loss, is weighted by the batch size.
    It takes `output` and `name` as `Metric` does, and no label.

    Example:
        >>> metric = fei.metrics.Mean()
        >>> totals = metric.measure(np.array([[1.0, 2.0], [3.0, 6.0]]), None)
        >>> round(metric.result(totals), 3)
        3.0
    """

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
    """The mean over samples of each sample's L2 norm.

    The output has the shape (batch, ...). It takes `output` and `name` as `Metric` does, and no label.

    Example:
        >>> metric = fei.metrics.Norm()
        >>> totals = metric.measure(np.array([[3.0, 4.0], [0.0, 1.0]]), None)
        >>> round(metric.result(totals), 3)
        3.0
    """

    default_name = "norm"

    def measure(self, prediction: Array, label: Array) -> Any:
        squares = np.square(prediction, dtype=np.float64).sum(tuple(range(1, prediction.ndim)))
        return np.sqrt(squares).sum(), len(prediction)
