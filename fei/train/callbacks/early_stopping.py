"""Stops training when the monitored metric no longer improves."""

from dataclasses import dataclass

from fei.graph.validation import check_int
from fei.train.callbacks.base import CALLBACKS, MonitoredCallback
from fei.train.run.context import Run


@CALLBACKS.register("early_stopping")
@dataclass(kw_only=True)
class EarlyStopping(MonitoredCallback):
    """Stops training when a metric stops improving. The module keeps its last weights, not the best.

    Args:
        monitor: The metric's name. By default "val_loss", or "train_loss" without validation data.
        mode: Whether "min" or "max" is best. By default it is inferred from the name.
        min_delta: The margin by which a value must beat the best to count as an improvement.
        patience: The number of epochs without improvement after which training stops.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> stop, sgd = fei.callbacks.EarlyStopping(patience=2), fei.optim.SGD(0)
        >>> len(module.fit_dataset([{"x": [1.0]}], optimizer=sgd, epochs=10, callbacks=stop, progress=False))
        3
    """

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
