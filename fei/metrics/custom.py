"""A metric defined by a user's function."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from fei.errors import BadArgument
from fei.graph.core import require
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.metrics.base import METRICS, Metric


@METRICS.register("custom")
@dataclass(frozen=True)
class Custom(Metric):
    """A metric computed by a function. It also takes the arguments of `Metric`.

    Args:
        function: `function(prediction, label)` takes two arrays of shape (samples, ...), and returns a number, an
            array to average, or a (sum, count) pair. By default it is called once on all samples, so any formula
            is exact.
        per_batch: Whether to call it on each batch instead, which keeps no samples in memory. A single number is
            then treated as a mean over the batch.

    Example:
        >>> metric = fei.metrics.Custom(lambda prediction, label: abs(prediction - label).max())
        >>> totals = metric.measure(np.array([2.0, 4.0]), np.array([1.0, 1.0]))
        >>> round(metric.result(totals), 3)
        3.0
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
        samples = np.atleast_1d(prediction), np.atleast_1d(label)
        return self._totals(*samples) if self.per_batch else samples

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
