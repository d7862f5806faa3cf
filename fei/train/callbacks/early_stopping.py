"""Stops training when the monitored metric no longer improves."""

from dataclasses import dataclass

from fei.graph.validation import check_int
from fei.train.callbacks.base import CALLBACKS, MonitoredCallback
from fei.train.run.context import Run


@CALLBACKS.register("early_stopping")
@dataclass(kw_only=True)
class EarlyStopping(MonitoredCallback):
    """Ends training after `patience` epochs without a new best. The module keeps its last weights."""

    patience: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.patience = check_int(self.patience, "patience", 1)

    def on_start(self, run: Run) -> None:
        if run.memory(self).get("waited", 0) >= self.patience:
            run.stop()

    def on_epoch_end(self, run: Run) -> None:
        if self.epochs_since_best(run) >= self.patience:
            run.stop()
