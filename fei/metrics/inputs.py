"""Selects a metric's prediction and label, and aligns and masks them for each batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fei.errors import BadArgument, ShapeError, suggest
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.metrics.base import Metric, Selector
from fei.metrics.output_analysis import OutputInfo
from fei.ops.nn.losses import strip_trailing_ones


@dataclass(frozen=True)
class MetricInputs:
    """The prediction and the label of one logged metric.

    A step's results hold the outputs by name, and targets and sample weights under the key `(OutputInfo, symbol)`.
    """

    name: str
    output: str | Selector
    label: str | Selector | None
    info: OutputInfo

    def measure(self, metric: Metric, batch: Mapping[str, Array], results: Mapping[Any, Array], rows: int) -> Any:
        """Returns a metric's totals for one batch of `rows` samples."""
        info = self.info
        prediction = results[self.output] if isinstance(self.output, str) else self._select(self.output, batch, results)
        if not metric.needs_label:
            # Repeat a scalar for each sample, which weights it by the batch size.
            return metric.measure(prediction if prediction.ndim else np.full(rows, prediction), np.zeros(0))
        if info.target is not None:
            label = results[OutputInfo, info.target]
        else:
            assert self.label is not None
            label = batch[self.label] if isinstance(self.label, str) else self._select(self.label, batch, results)
        prediction, label = _align(prediction, label, info)
        mask = None if info.row_weights is None else results[OutputInfo, info.row_weights] != 0
        ignored = info.ignore_label if metric.ignore_label is None else metric.ignore_label
        if mask is not None:
            mask = mask.reshape(label.shape[: max(len(strip_trailing_ones(mask.shape)), 1)])
        if ignored is not None:
            is_kept = label != ignored
            mask = is_kept if mask is None else (is_kept.T & mask.T).T  # broadcast from the first axis
        if mask is not None:
            if prediction.shape[: mask.ndim] != mask.shape:
                message = f"{self.name} cannot compare the output {prediction.shape} with the labels {label.shape}."
                raise ShapeError(message, location=user_line())
            prediction, label = metric.apply_mask(mask, prediction, label)
        return metric.measure(prediction, label)

    def _select(self, selector: Selector, batch: Mapping[str, Array], results: Mapping[Any, Array]) -> Array:
        chosen = selector(batch, {name: x for name, x in results.items() if isinstance(name, str)})
        if isinstance(chosen, tuple) or (array := np.asarray(chosen)).dtype.kind not in "fiub":
            message = f"the selector of {self.name} must return one array of numbers, not {chosen!r:.80}."
            raise BadArgument(message, location=user_line())
        return array


def _align(prediction: Array, label: Array, info: OutputInfo) -> tuple[Array, Array]:
    """Moves the class axis last, and reshapes the label to the prediction's shape, with or without that axis."""
    if info.transposed is not None:
        prediction = prediction.transpose(info.transposed or None)
    if info.class_axis != -1:
        label = np.moveaxis(label, info.class_axis, -1) if label.shape == prediction.shape else label
        prediction = np.moveaxis(prediction, info.class_axis, -1)
    if info.reshaped:
        rows = label.shape[: len(strip_trailing_ones(label.shape))] or (1,)
        prediction = prediction.reshape(label.shape if label.size == prediction.size else (*rows, -1))
    if label.shape not in (prediction.shape, prediction.shape[:-1]) or label.size == prediction.size:
        for shape in (prediction.shape, prediction.shape[:-1]):
            if strip_trailing_ones(label.shape) == strip_trailing_ones(shape):
                return prediction, label.reshape(shape)
    return prediction, label


def resolve_inputs(
    metric: Metric, infos: Mapping[str, OutputInfo], labels: tuple[str, ...], inputs: tuple[str, ...]
) -> list[MetricInputs]:
    """Returns a `MetricInputs` for each output that a metric applies to."""
    chosen = _select_outputs(metric, infos)
    is_multi_output = len(infos) > 1 and (len(labels) > 1 or not metric.needs_label)
    resolved = []
    for output in chosen:
        name = metric.name or metric.title
        if isinstance(output, str) and (len(chosen) > 1 or (is_multi_output and metric.name is None)):
            name = f"{output}_{name}"
        info, label = infos[output] if isinstance(output, str) else OutputInfo(), metric.label
        if metric.needs_label and not (info.is_scored and label in (None, info.label)):
            if label is None and len(labels) != 1:
                choice = f"to choose among {list(labels)}" if labels else "as this module has no labels"
                raise BadArgument(f"{name} needs label= {choice}.", location=user_line())
            label = labels[0] if label is None else label
            if isinstance(label, str) and label not in inputs:
                raise BadArgument(f"{name} needs the label {label!r}. {suggest(label, inputs)}", location=user_line())
            # No loss compares this pair, but another loss's ignore_label still marks padding in this label.
            ignored = next((other.ignore_label for other in infos.values() if other.label == label), None)
            ignored = info.ignore_label if callable(label) else ignored
            info = replace(info, ignore_label=ignored, target=None, row_weights=None, transposed=None, reshaped=False)
        resolved.append(MetricInputs(name, output, info.label if label is None else label, info))
    return resolved


def _select_outputs(metric: Metric, infos: Mapping[str, OutputInfo]) -> list[str | Selector]:
    if isinstance(metric.output, str) and metric.output not in infos:
        message = f"there is no output named {metric.output!r}. {suggest(metric.output, infos)}"
        raise BadArgument(message, location=user_line())
    if metric.output is not None:
        return [metric.output]
    if not metric.needs_label or len(infos) == 1:
        return [*infos]
    named = isinstance(metric.label, str)
    paired = [name for name, info in infos.items() if (info.label == metric.label if named else info.is_scored)]
    if not paired:
        raise BadArgument(f"{metric.title} needs output= to choose among {list(infos)}.", location=user_line())
    return [*([name for name in paired if metric.applies_to(infos[name])] or paired)]
