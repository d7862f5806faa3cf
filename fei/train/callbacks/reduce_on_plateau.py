"""Lowers the learning rate when the monitored metric no longer improves."""

from dataclasses import dataclass

from fei.graph.validation import check_int, check_number
from fei.train.callbacks.base import CALLBACKS, MonitoredCallback
from fei.train.run.context import Run


@CALLBACKS.register("reduce_on_plateau")
@dataclass(kw_only=True)
class ReduceOnPlateau(MonitoredCallback):
    """Lowers the learning rate when a metric stops improving.

    Args:
        monitor: The metric's name. By default "val_loss", or "train_loss" without validation data.
        mode: Whether "min" or "max" is best. By default it is inferred from the name.
        min_delta: The margin by which a value must beat the best to count as an improvement.
        factor: What each reduction multiplies the learning rate by.
        patience: The number of epochs without improvement before each reduction.
        min_lr: The learning rate below which it is not reduced.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> reduce, sgd = fei.callbacks.ReduceOnPlateau(factor=0.5, patience=1), fei.optim.SGD(0.1)
        >>> _ = module.fit_dataset([{"x": [0.0]}], optimizer=sgd, epochs=3, callbacks=reduce, progress=False)
        >>> module.last_lr
        0.05
    """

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
