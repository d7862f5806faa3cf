"""`Evaluation`: a module's results on one dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fei.cli.evaluation.figures import Figures, figures
from fei.cli.evaluation.predictions import Predictions, score
from fei.cli.terminal import pluralize
from fei.data import Dataset
from fei.metrics import Metric
from fei.train.module import Module


@dataclass(frozen=True)
class Evaluation:
    """The figures of a module on a dataset. `predictions` is None unless each row has one plain label."""

    module: Module
    dataset: Dataset
    subject: str  # as in "24 rows of the validation data"
    figures: Figures
    predictions: Predictions | None

    @classmethod
    def run(
        cls, module: Module, dataset: Dataset, source: str, metrics: Sequence[Metric], train: Dataset | None
    ) -> Self:
        """Evaluate in one pass. Without the training data, the baseline is fitted to `dataset` itself."""
        scores, found = score(module, dataset, metrics, dataset if train is None else train)
        result = figures(scores, found, metrics, "these rows" if train is None else "the training rows")
        return cls(module, dataset, f"{pluralize(dataset.rows, 'row')} of {source}", result, found)
