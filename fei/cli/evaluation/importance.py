"""Permutation importance: how much worse a table's model gets when one column is shuffled."""

import time
from dataclasses import dataclass

import numpy as np

from fei.cli.evaluation.result import Evaluation
from fei.cli.model_loading import input_renamer
from fei.data.dataset import origin, with_origin
from fei.data.tables.dataset import TableDataset

MAX_ROWS, MAX_REPEATS, MAX_SECONDS = 2000, 5, 20


@dataclass(frozen=True)
class Importance:
    """`rises` holds each column's rise in `loss` at each shuffle, largest mean first. `skipped` had no time left."""

    rows: int
    loss: float
    rises: dict[str, list[float]]
    skipped: int


def permutation_importance(evaluation: Evaluation) -> Importance | None:
    """The importance of the columns, or None if the data is not a table."""
    module, (source, rows) = evaluation.module, origin(evaluation.dataset)
    if not isinstance(source, TableDataset):
        return None
    table = source.select(np.random.default_rng(0).permutation(rows)[:MAX_ROWS])
    names = [column["name"] for column in table.preprocessing["columns"]]

    def loss(data: TableDataset) -> float:
        prepared = with_origin(evaluation.dataset, data.rebatch(256))
        return module.score(prepared, make_binding=input_renamer(module))["loss"]

    unshuffled, deadline = loss(table), time.monotonic() + MAX_SECONDS
    rises: dict[str, list[float]] = {}
    for seed in range(MAX_REPEATS):
        for index, name in enumerate(names):
            if time.monotonic() < deadline:
                rises.setdefault(name, []).append(loss(table.permuted(index, seed)) - unshuffled)
    ranked = dict(sorted(rises.items(), key=lambda item: -np.mean(item[1])))
    return Importance(table.rows, unshuffled, ranked, len(names) - len(rises))
