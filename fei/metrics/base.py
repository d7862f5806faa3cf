"""The metric base class and registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

from fei.graph.core import require
from fei.graph.types import Array
from fei.graph.validation import check_number
from fei.metrics.output_analysis import OutputInfo
from fei.registry import Registry

METRICS: Registry["Metric"] = Registry("metric")

Selector: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], Any]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """Base class of metrics. A subclass defines `measure`, and may define `result`.

    A metric is stateless, so one instance can serve training and validation at once. By default it compares what the
    loss compares, and skips samples whose loss weight is 0. A module with several outputs logs it once for each output
    that it applies to, as `<output>_<metric>`.

    Args:
        output: The prediction: an output's name, or a function of `(batch, outputs)` that returns an array.
        label: The label: an input's name, or such a function.
        name: The name under which the value is logged.
        ignore_label: A label value to skip. The default is the loss's `ignore_label`.

    Example:
        >>> class Bias(fei.metrics.Metric):
        ...     def measure(self, prediction, label):
        ...         return (prediction - label).sum(), label.size
        >>> y = sym.variable("x") * sym.variable("w", shape=(), init=2)
        >>> module = fei.Module(y, sym.mean_squared_error(y, sym.variable("y")), data={"x": (None,)}, labels=["y"])
        >>> module.score({"x": [1, 2], "y": [1, 1]}, [Bias(), "mse"])
        {'loss': 5.0, 'bias': 2.0, 'mse': 5.0}
    """

    default_name: ClassVar[str] = ""
    needs_label: ClassVar[bool] = True
    output: str | Selector | None = None
    label: str | Selector | None = None
    name: str | None = None
    ignore_label: float | None = None

    def __post_init__(self) -> None:
        for what, selector in (("output", self.output), ("label", self.label)):
            if not (selector is None or isinstance(selector, str) or callable(selector)):
                require(False, f"{what} must be a name or a function of (batch, outputs), not {selector!r:.80}.")
        if self.name is not None:
            require(isinstance(self.name, str) and self.name, f"name must be text, not {self.name!r:.80}.")
        if self.ignore_label is not None:
            check_number(self.ignore_label, "ignore_label")

    @property
    def title(self) -> str:
        """The logged name, unless `name` is given."""
        return self.default_name or type(self).__name__.lower()

    @property
    def keeps_rows(self) -> bool:
        """Whether `result` needs every sample.

        If so, `measure` returns a tuple of arrays, and `result` receives each concatenated over batches on axis 0.
        """
        return False

    def measure(self, prediction: Array, label: Array) -> Any:
        """Returns the totals of one batch.

        A label whose shape differs from the prediction's only by axes of size 1 arrives in the prediction's shape.
        """
        raise NotImplementedError

    def result(self, totals: Any) -> float:
        """Returns the metric's value from the totals summed over batches, by default a (sum, count) pair."""
        return float(totals[0] / totals[1]) if totals[1] else float("nan")

    def applies_to(self, info: OutputInfo) -> bool:
        """Whether to use this metric by default for one of several outputs. If none matches, all are used."""
        return True

    def with_defaults(self, info: OutputInfo) -> Self:
        """Returns this metric with its unset arguments inferred from the graph."""
        return self

    def apply_mask(self, mask: Array, prediction: Array, label: Array) -> tuple[Array, Array]:
        """Returns the prediction and label where `mask`, which covers the label's leading axes, is true."""
        return prediction[mask], label[mask]
