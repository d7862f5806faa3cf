"""What every metric has: a choice of what to compare, and totals that combine over batches."""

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
    """Settings only, so one metric serves training and validation at once. A subclass defines `measure`.

    `output` and `label` say what is compared, each as a name or as a function of `(batch, outputs)`. Left out, they
    follow the loss, and a module with several heads gets the metric once for each, as `<output>_<metric>`.
    Labels equal to `ignore_label`, which is the loss's by default, do not count. Nor do rows that the loss weights 0.
    """

    default_name: ClassVar[str] = ""
    needs_label: ClassVar[bool] = True
    output: str | Selector | None = None
    label: str | Selector | None = None
    name: str | None = None
    ignore_label: float | None = None

    def __post_init__(self) -> None:
        for what, choice in (("output", self.output), ("label", self.label)):
            if not (choice is None or isinstance(choice, str) or callable(choice)):
                require(False, f"{what} must be a name or a function of (batch, outputs), not {choice!r:.80}.")
        if self.name is not None:
            require(isinstance(self.name, str) and self.name, f"name must be text, not {self.name!r:.80}.")
        if self.ignore_label is not None:
            check_number(self.ignore_label, "ignore_label")

    @property
    def title(self) -> str:
        """The score's name, where `name` gives none."""
        return self.default_name or type(self).__name__.lower()

    @property
    def keeps_rows(self) -> bool:
        """If so, `measure` gives a tuple of arrays, and `result` gets each joined over all batches along axis 0."""
        return False

    def measure(self, prediction: Array, label: Array) -> Any:
        """The totals for one batch. A label that differs from the prediction only by axes of 1 has its shape."""
        raise NotImplementedError

    def result(self, totals: Any) -> float:
        """The score, from the sum of all batches' totals. By default they are a sum and a count."""
        return float(totals[0] / totals[1]) if totals[1] else float("nan")

    def applies_to(self, info: OutputInfo) -> bool:
        """Whether this applies by default to one of several heads. If none suits, it applies to all."""
        return True

    def with_defaults(self, info: OutputInfo) -> Self:
        """This metric, with what was left open settled by what the graph says about its output."""
        return self

    def apply_mask(self, counts: Array, prediction: Array, label: Array) -> tuple[Array, Array]:
        """The part of a batch that counts, given as a mask over the label's leading axes."""
        return prediction[counts], label[counts]
