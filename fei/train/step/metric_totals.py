"""Accumulates the loss and the metrics over batches."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fei.errors import BadArgument, ShapeError
from fei.graph.core import Symbol
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.metrics import METRICS, Metric
from fei.metrics.inputs import MetricInputs, resolve_inputs
from fei.metrics.output_analysis import analyze_outputs
from fei.runtime.inputs import Inputs
from fei.train.step.objective import Objective

MetricsLike = Metric | str | Iterable[Metric | str]


class Scorer:
    """Running totals of the loss and the metrics. `train_step` makes one per call, so creating one must be cheap."""

    def __init__(
        self, objective: Objective | None, metrics: MetricsLike, outputs: Mapping[str, Symbol], inputs: Inputs
    ) -> None:
        self.objective, self._row_inputs = objective, inputs.rows_first
        self.metrics: dict[str, Metric] = {}
        self.totals: dict[str, Array] = {}
        self._rows: dict[str, list[tuple[Array, ...]]] = {}  # per batch, for metrics that need every sample
        self._sources: dict[str, MetricInputs] = {}
        for given in metrics if hasattr(metrics, "__iter__") and not isinstance(metrics, str) else [metrics]:
            metric = _metric_by_name(given, METRICS.find(given)) if isinstance(given, str) else given
            if not isinstance(metric, Metric):
                message = f"expected a metric, such as fei.metrics.Accuracy(), not {given!r:.80}."
                raise BadArgument(f"{message} Wrap a function in fei.metrics.Custom.", location=user_line())
            for source in self._find_sources(metric, outputs, inputs):
                if source.name in self.metrics or source.name == "loss":
                    raise BadArgument(f"two scores are named {source.name!r}. Use name=.", location=user_line())
                self.metrics[source.name], self._sources[source.name] = metric.with_defaults(source.info), source

    def _find_sources(self, metric: Metric, outputs: Mapping[str, Symbol], inputs: Inputs) -> list[MetricInputs]:
        objective = self.objective
        # A selector may be a new lambda at each step, so caching those would leak.
        if objective is None or callable(metric.output) or callable(metric.label):
            infos = objective.output_infos if objective else analyze_outputs(outputs, None, {})
            return resolve_inputs(metric, infos, inputs.labels, inputs.names)
        key = metric.output, metric.label, metric.name, metric.title, type(metric)
        if key not in objective.sources:
            objective.sources[key] = resolve_inputs(metric, objective.output_infos, inputs.labels, inputs.names)
        return objective.sources[key]

    def add(self, arrays: Mapping[str, Array], outputs: Mapping[Any, Array]) -> None:
        """Adds one batch, given its inputs and the step's outputs."""
        names = (*self._row_inputs, *arrays)  # cached features stand in for some inputs
        batch_size = next((len(arrays[name]) for name in names if name in arrays and arrays[name].ndim), 1)
        if self.objective:
            self._add("loss", np.array(self.objective.measure(outputs, batch_size)))
        for name, metric in self.metrics.items():
            measured = self._sources[name].measure(metric, arrays, outputs, batch_size)
            if metric.keeps_rows:
                self._append_rows(name, measured)
            else:
                self._add(name, np.array(measured, np.float64))

    def _add(self, name: str, totals: Array) -> None:
        if name in self.totals and self.totals[name].shape != totals.shape:
            message = f"{name} needs the same number of classes in every batch: its totals were"
            raise ShapeError(f"{message} {self.totals[name].shape}, then {totals.shape}.", location=user_line())
        self.totals[name] = self.totals[name] + totals if name in self.totals else totals

    def _append_rows(self, name: str, parts: Iterable[Array]) -> None:
        batches = self._rows.setdefault(name, [])
        copies = tuple(np.array(part) for part in parts)  # a data loader may reuse its arrays
        for old, new in zip(batches[0] if batches else (), copies, strict=False):
            if old.shape[1:] != new.shape[1:]:
                message = f"{name} cannot join batches of the shapes {old.shape} and {new.shape}."
                raise ShapeError(f"{message} Give Custom per_batch=True.", location=user_line())
        batches.append(copies)

    def _all_rows(self, name: str) -> tuple[Array, ...]:
        return tuple(np.concatenate(parts) for parts in zip(*self._rows.get(name, ()), strict=True))

    def scores(self) -> dict[str, float]:
        """Returns the metric values so far. They are NaN before the first batch."""
        return {name: self._score(name) for name in self._names()}

    def running_scores(self) -> dict[str, float]:
        """Returns `scores` for a progress bar, without metrics such as AUC that rescan every sample."""
        return {name: self._score(name) for name in self._names() if name not in self._rows}

    def _names(self) -> list[str]:
        return ["loss", *self.metrics] if self.objective else [*self.metrics]

    def _score(self, name: str) -> float:
        if name in self._rows:
            return float(self.metrics[name].result(self._all_rows(name)))
        if name not in self.totals:
            return float("nan")
        if self.objective and name == "loss":
            return self.objective.result(self.totals[name].tolist())
        return float(self.metrics[name].result(self.totals[name]))

    def state(self) -> dict[str, Array]:
        """Returns copies of the totals, and under "settings" the UTF-8 bytes of a description of the metrics."""
        state = {"settings": np.frombuffer(self._settings().encode(), np.uint8).copy()}
        state |= {f"sum/{name}": totals.copy() for name, totals in self.totals.items()}
        return state | {f"{i}/{name}": part for name in self._rows for i, part in enumerate(self._all_rows(name))}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Replaces the totals with a `state` of the same metrics."""
        self._check(state)
        self.totals, self._rows = {}, {}
        self.add_totals(state)

    def add_totals(self, state: Mapping[str, Array]) -> None:
        """Adds the `state` of another scorer, which may be empty."""
        self._check(state)
        for name in self._names():
            if f"sum/{name}" in state:
                self._add(name, np.array(state[f"sum/{name}"]))
            elif f"0/{name}" in state:
                self._append_rows(name, [state[key] for i in range(len(state)) if (key := f"{i}/{name}") in state])

    def _settings(self) -> str:
        """Describes the metrics, identically in every process and for any order of them."""
        parts = [f"loss of {len(self.objective.terms)} terms"] if self.objective else []
        for name, metric in sorted(self.metrics.items()):
            given = sorted((key, x) for key, x in vars(metric).items() if isinstance(x, str | int | float | np.number))
            settings = ", ".join(f"{key}={x}" for key, x in given if not key.startswith("_"))
            parts.append(f"{name}: {type(metric).__name__}({settings})")
        return "; ".join(parts)

    def _check(self, state: Mapping[str, Array]) -> None:
        saved = np.asarray(state.get("settings", ()), np.uint8).tobytes().decode(errors="replace")
        if saved != self._settings():
            message = f"the running totals are for [{saved}], but the scores are now [{self._settings()}]."
            raise BadArgument(f"{message} Use the same metrics.", location=user_line())


@functools.cache
def _metric_by_name(name: str, constructor: Callable[..., Metric]) -> Metric:
    """Builds a metric once. The constructor is part of the cache key, because a name can be re-registered."""
    return METRICS.build(name, {})
