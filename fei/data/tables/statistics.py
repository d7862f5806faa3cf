"""The statistics of a table's training rows: centres and scales, and the label's mean in each category."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Preprocessing
from fei.data.tables.encoder import category_features, look_up

_FOLDS = 10
_PRIOR_ROWS = 5  # a category's mean is smoothed as if it had this many more rows with the overall mean


def with_statistics(fitted: Preprocessing, values: NDArray[np.float64], labels: NDArray[Any] | None) -> Preprocessing:
    """Return the preprocessing with the statistics of these rows. Its features stay the same."""
    columns, targets = [], _targets(fitted, labels, len(values))
    for column, cells in zip(fitted["columns"], values.T, strict=True):
        if "frequent" in column:
            counts, means = _by_category(cells, len(column["categories"]), targets)
            column = column | {"counts": counts.tolist(), "means": means.round(5).tolist()}
        elif "categories" not in column:
            known = cells[~np.isnan(cells)]
            is_robust = "date" in column or fitted.get("scaling") == "robust"
            column = column | (_robust if is_robust else _standard)(known if known.size else np.zeros(1))
        columns.append(column)
    return {**fitted, "columns": columns}


def out_of_fold(
    fitted: Preprocessing, values: NDArray[np.float64], labels: NDArray[Any] | None
) -> dict[int, NDArray[np.float32]]:
    """Return, by column, the training rows' category features, each from the other folds so that no label leaks."""
    columns = {index: column for index, column in enumerate(fitted["columns"]) if "frequent" in column}
    if not columns:
        return {}
    targets = _targets(fitted, labels, len(values))
    folds = np.random.default_rng(0).permutation(len(values)) % _FOLDS
    features = {index: np.empty((len(values), 1 + len(targets)), np.float32) for index in columns}
    for index, column in columns.items():
        codes = np.ascontiguousarray(values[:, index])
        for inside in (folds == fold for fold in range(_FOLDS)):
            counts, means = _by_category(np.where(inside, np.nan, codes), len(column["categories"]), targets)
            table = category_features(counts * _FOLDS / (_FOLDS - 1), means, max(column["counts"]))
            features[index][inside] = look_up(table, codes[inside])
    return features


def _standard(known: NDArray[np.float64]) -> Preprocessing:
    # The mean of equal numbers can be off by a rounding error, which must not become the scale.
    if known.min() == known.max():
        return {"mean": float(known[0]), "scale": 1.0}
    return {"mean": float(known.mean()), "scale": float(known.std()) or 1.0}


def _robust(known: NDArray[np.float64]) -> Preprocessing:
    low, first, median, third, high = np.quantile(known, [0, 0.25, 0.5, 0.75, 1]).tolist()
    return {"center": median, "scale": third - first or (high - low) / 2 or 1.0, "range": [low, high]}


def _targets(fitted: Preprocessing, labels: NDArray[Any] | None, rows: int) -> NDArray[np.float64]:
    """What is averaged in each category, standardized, as (averaged, rows): labels, or flags for classes."""
    if labels is None or not fitted.get("averaged"):
        return np.empty((0, rows))
    if "classes" in fitted:
        targets = np.array([labels == fitted["classes"].index(name) for name in fitted["averaged"]], np.float64)
    else:
        targets = labels.T[: len(fitted["averaged"])].astype(np.float64)
    deviation = targets.std(axis=1, keepdims=True)
    return np.asarray((targets - targets.mean(axis=1, keepdims=True)) / np.where(deviation, deviation, 1))


def _by_category(
    codes: NDArray[np.float64], size: int, targets: NDArray[np.float64]
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Each category's count, and its smoothed means as (averaged, categories)."""
    bins = np.nan_to_num(codes, nan=size).astype(np.intp)
    counts = np.bincount(bins, minlength=size)[:size]
    sums = np.array([np.bincount(bins, target, size)[:size] for target in targets]).reshape(-1, size)
    return counts, sums / (counts + _PRIOR_ROWS)
