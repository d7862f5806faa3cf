"""Turns predictions into tables and findings: scores beside a baseline's, and results by class or residuals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fei.cli.evaluation.predictions import Predictions
from fei.cli.evaluation.tables import Table, number, one_line, shorten
from fei.cli.terminal import format_names
from fei.graph.types import Array
from fei.metrics import AUC, MAE, MSE, RMSE, Accuracy, CrossEntropy, Metric
from fei.metrics.output_analysis import OutputInfo
from fei.metrics.prediction_kind import ClassificationMetric
from fei.metrics.regression import r_squared

_MAX_ROWS = 20  # of a table with a row for each class or label
_MAX_MATRIX = 12  # classes
_CHUNK = 4096  # rows that a metric measures at once, which bounds its memory
_SELECTORS = ("output", "label", "ignore_label", "threshold", "from_logits", "multilabel")


@dataclass
class Figures:
    """`scores` maps a name to the model's value and the baseline's. `findings` are sentences that call for action."""

    scores: dict[str, tuple[float, float | None]]
    baseline: str = ""  # what it always answers
    tables: list[Table] = field(default_factory=list)
    matrix: Table | None = None
    findings: list[str] = field(default_factory=list)

    @property
    def score_table(self) -> Table:
        """The scores, beside the baseline's if there is one."""
        rows = [[name, number(ours, 6), number(theirs, 6)] for name, (ours, theirs) in self.scores.items()]
        return Table("", [row[: 3 if self.baseline else 2] for row in [["", "model", "baseline"], *rows]])

    def __str__(self) -> str:
        parts = [f"{self.score_table}\n{self.baseline}", *self.tables, self.matrix, "\n".join(self.findings)]
        return "\n\n".join(str(part) for part in parts if part)


def figures(
    scores: Mapping[str, float], found: Predictions | None, metrics: Sequence[Metric], fitted_to: str
) -> Figures:
    """The figures for `scores`, which `metrics` gave. `fitted_to` names the data that the baseline comes from."""
    result = Figures({name: (value, None) for name, value in scores.items()})
    if found is None:
        return result
    constant = np.broadcast_to(found.baseline, found.values.shape)
    for metric in metrics:
        if (name := metric.name or metric.title) in scores and _has_baseline(metric, found):
            result.scores[name] = scores[name], _measure(metric, found, constant)
    usual = [RMSE(), MAE()] if found.kind == "numbers" else [Accuracy(), CrossEntropy()]
    pairs = {x.title: (_measure(x, found, found.values), _measure(x, found, constant)) for x in usual}
    if found.kind == "numbers":
        own, trivial = (_mean(r_squared(found.labels - values, found.labels)) for values in (found.values, constant))
        pairs["r2"] = own, trivial
        means = format_names([number(mean) for mean in found.baseline], 4)
        result.baseline = f"The baseline always answers {means}, the mean of {fitted_to}."
        result.tables = [_residuals(found)]
        if pairs["rmse"][0] >= pairs["rmse"][1]:
            result.findings.append("The model's RMSE is no better than the baseline's.")
    else:
        auc = _add_classes(result, found, fitted_to)
        pairs["auc"] = auc, math.nan if math.isnan(auc) else 0.5
        if pairs["accuracy"][0] <= pairs["accuracy"][1]:
            is_informative = pairs["cross_entropy"][0] < pairs["cross_entropy"][1] and auc > 0.5
            advice = " Its probabilities are better, so rank rows by them or choose a threshold." * is_informative
            result.findings.append(f"The model's accuracy is no better than the baseline's.{advice}")
    if "auc" in scores and AUC() in metrics and "auc" in pairs:
        result.scores["auc"] = scores["auc"], pairs["auc"][1]
    result.scores |= {name: pair for name, pair in pairs.items() if name not in scores}
    return result


def _has_baseline(metric: Metric, found: Predictions) -> bool:
    """Whether a metric compares the same prediction and label, in the same way, as `found` holds them."""
    suits = isinstance(metric, MAE | MSE if found.kind == "numbers" else ClassificationMetric)
    return suits and not metric.keeps_rows and all(getattr(metric, key, None) is None for key in _SELECTORS)


def _measure(metric: Metric, found: Predictions, values: Array) -> float:
    metric = metric.with_defaults(OutputInfo(from_logits=True, multilabel=found.kind == "multilabel"))
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(values), _CHUNK)]
    return metric.result(np.sum([metric.measure(values[rows], found.labels[rows]) for rows in chunks], axis=0))


def _mean(values: Array) -> float:
    """The mean of the values that are defined."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def _ratio(numerators: Array, denominators: Array) -> Array:
    return np.asarray(numerators / np.where(denominators == 0, np.nan, denominators))


def _residuals(found: Predictions) -> Table:
    residuals = found.labels - found.values
    explained = r_squared(residuals, found.labels)
    columns = np.array([explained, residuals.mean(0), *np.quantile(residuals, [0, 0.05, 0.5, 0.95, 1], axis=0)]).T
    shown, which = _worst(explained, "labels with the lowest r2")
    rows = [[shorten(found.names[index], 30), *map(number, columns[index])] for index in shown]
    header = ["", "r2", "mean", "min", "5%", "median", "95%", "max"]
    return Table(f"Residuals: the label minus the prediction{which}", [header, *rows])


def _worst(scores: Array, what: str) -> tuple[list[int], str]:
    """The indices to list, and an addition to the title if they are not all."""
    if len(scores) <= _MAX_ROWS:
        return list(range(len(scores))), ""
    return np.argsort(scores, kind="stable")[:_MAX_ROWS].tolist(), f" (the {_MAX_ROWS} of {len(scores):,} {what})"


def _add_classes(result: Figures, found: Predictions, fitted_to: str) -> float:
    """Adds the baseline, the tables and the findings of a classifier. Returns the mean of the classes' AUCs."""
    names, ids = [one_line(shorten(name, 30)) for name in found.names], np.arange(len(found.names))
    if found.kind == "multiclass":
        choices, best = found.values.argmax(1), found.baseline.argmax()
        actual, predicted, noun = found.labels[:, None] == ids, choices[:, None] == ids, "class"
        share = f"{math.exp(found.baseline[best]):.1%} of {fitted_to}"
        result.baseline = f"The baseline always answers {names[best]}, which is {share}."
        result.matrix = _confusions(found.labels, choices, names)
    else:
        actual, predicted, noun = found.labels > 0.5, found.values > 0, "label"
        result.baseline = f"The baseline always gives each label its more frequent answer in {fitted_to}."
    hits, counts, said = (actual & predicted).sum(0), actual.sum(0), predicted.sum(0)
    auc, recall = np.array([_auc(found.values[:, index], actual[:, index]) for index in ids]), _ratio(hits, counts)
    columns = np.array([_ratio(hits, said), recall, auc]).T
    shown, which = _worst(recall, "with the lowest recall")
    rows = [
        [names[index], f"{counts[index]:,}", f"{said[index]:,}"]
        + ["-" if math.isnan(value) else f"{value:.3f}" for value in columns[index]]
        for index in shown
    ]
    result.tables = [Table(f"By {noun}{which}", [["", "rows", "predicted", "precision", "recall", "auc"], *rows])]
    if (missed := (said == 0) & (counts > 0)).any():
        listed, verb = format_names([names[index] for index in ids[missed]]), "have" if missed.sum() > 1 else "has"
        total = int(actual[:, missed].any(1).sum())
        result.findings.append(f"The model never predicts {listed}, which {verb} {total:,} of {len(actual):,} rows.")
    return _mean(auc)


def _auc(scores: Array, actual: Array) -> float:
    metric = AUC(multilabel=True)
    return metric.result(metric.measure(scores, actual))


def _confusions(labels: Array, choices: Array, names: list[str]) -> Table | None:
    """The confusion matrix, or for many classes its largest entries off the diagonal."""
    count = len(names)
    codes = labels * count + choices
    if count <= _MAX_MATRIX:
        matrix = np.bincount(codes, minlength=count * count).reshape(count, count)
        rows = [[name, *(f"{cell:,}" for cell in row)] for name, row in zip(names, matrix, strict=True)]
        return Table("Confusion matrix: a row for each label, a column for each prediction", [["", *names], *rows])
    codes, totals = np.unique(codes[labels != choices], return_counts=True)
    order = np.argsort(-totals, kind="stable")[:_MAX_MATRIX]
    rows = [[names[codes[index] // count], names[codes[index] % count], f"{totals[index]:,}"] for index in order]
    return Table("The most frequent confusions", [["label", "predicted", "rows"], *rows]) if rows else None
