"""Lowers the learning rate when the monitored metric no longer improves."""

from dataclasses import dataclass

from fei.graph.validation import check_int, check_number
from fei.train.callbacks.base import CALLBACKS, MonitoredCallback
from fei.train.run.context import Run


@CALLBACKS.register("reduce_on_plateau")
@dataclass(kw_only=True)
class ReduceOnPlateau(MonitoredCallback):
    """Multiplies the rate by `factor` after each `patience` epochs without a new best, down to `min_lr`."""

    factor: float = 0.1
    patience: int = 5
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.factor, self.min_lr = check_number(self.factor, "factor", 0, 1), check_number(self.min_lr, "min_lr", 0)
        self.patience = check_int(self.patience, "patience", 1)

    def on_start(self, run: Run) -> None:
        run.module.updater.lr_scale = run.memory(self).get("scale", 1.0)

    def on_epoch_end(self, run: Run) -> None:
        updater, waited = run.module.updater, self.epochs_since_best(run)
        if waited and waited % self.patience == 0 and updater.last_lr:
            updater.lr_scale *= min(1, max(self.factor, self.min_lr / updater.last_lr))
            run.memory(self)["scale"] = updater.lr_scale

    def on_end(self, run: Run) -> None:
        run.module.updater.lr_scale = 1.0
