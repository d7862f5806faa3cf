"""Stops training when the monitored metric no longer improves."""

from dataclasses import dataclass

from fei.graph.core import require
from fei.graph.validation import check_int
from fei.runtime.parameter import Kind
from fei.train import checkpointing
from fei.train.callbacks.base import CALLBACKS, MonitoredCallback
from fei.train.run.context import Run

_AVERAGE = "average/"  # before the name of a parameter's average, among the best arrays


@CALLBACKS.register("early_stopping")
@dataclass(kw_only=True)
class EarlyStopping(MonitoredCallback):
    """Stops training when a metric stops improving.

    Args:
        monitor: The metric's name. By default "val_loss", or "train_loss" without validation data.
        mode: Whether "min" or "max" is best. By default it is inferred from the name.
        min_delta: The margin by which a value must beat the best to count as an improvement.
        patience: The number of epochs without improvement after which training stops.
        restore_best: Whether the module gets the best epoch's weights back when training ends, early or not. A run's
            folder then gets them as final.fei, and stands for that file. By default the module keeps its last weights.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> stop, sgd = fei.callbacks.EarlyStopping(patience=2), fei.optim.SGD(0)
        >>> len(module.fit_dataset([{"x": [1.0]}], optimizer=sgd, epochs=10, callbacks=stop, progress=False))
        3
    """

    patience: int = 5
    restore_best: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.patience = check_int(self.patience, "patience", 1)
        require(isinstance(self.restore_best, bool), "restore_best must be True or False.")

    def on_start(self, run: Run) -> None:
        if run.memory(self).get("waited", 0) >= self.patience:
            run.stop()

    def on_epoch_end(self, run: Run) -> None:
        waited = self.epochs_since_best(run)
        if self.restore_best and not waited:
            changing = {name: x for name, x in run.module.binding.parameters.items() if x.kind is not Kind.FIXED}
            run.arrays(self).update({name: x.buffer.read() for name, x in changing.items()})
            average = run.module.updater.average
            run.arrays(self).update({_AVERAGE + name: x.read() for name, x in average.current().items()})
            run.memory(self).update(epoch=run.epoch, average_total=average.total)
        if waited >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        is_finished = run.stopped or len(run.history) >= run.epochs  # not so after an error or Ctrl-C
        if not (self.restore_best and is_finished and (best := run.arrays(self))):
            return
        run.module.set_params({name: x for name, x in best.items() if name in run.module.binding.parameters})
        averages = {name.removeprefix(_AVERAGE): x for name, x in best.items() if name.startswith(_AVERAGE)}
        run.module.updater.average.restore(run.memory(self).get("average_total", 0.0), averages)
        scores = run.history[run.memory(self)["epoch"] - 1]
        run.module.scores = {name: value for name, value in scores.items() if name != "epoch"}
        if run.folder:
            checkpointing.write_final(run.module, run.folder, run.memory(self)["epoch"], refit=False)
