"""Logs the learning rate."""

from dataclasses import dataclass

from fei.graph.validation import check_int
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.run.context import Run


@CALLBACKS.register("learning_rate")
@dataclass
class LearningRate(Callback):
    """Adds the learning rate, as "lr", to each epoch's entry in the history.

    Args:
        every: An interval in steps at which to log it too.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> log, sgd = fei.callbacks.LearningRate(), fei.optim.SGD(0.25)
        >>> module.fit_dataset([{"x": [1.0]}], optimizer=sgd, epochs=1, callbacks=log, progress=False)
        [{'epoch': 1, 'train_loss': 1.0, 'lr': 0.25}]
    """

    every: int | None = None

    def __post_init__(self) -> None:
        self.every = None if self.every is None else check_int(self.every, "every", 1)

    def on_batch_end(self, run: Run) -> None:
        if self.every and run.updates and run.step % self.every == 0:
            run.log("lr", run.module.last_lr or 0)

    def on_epoch_end(self, run: Run) -> None:
        run.scores["lr"] = run.module.last_lr or 0
