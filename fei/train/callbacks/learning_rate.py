"""Logs the learning rate."""

from dataclasses import dataclass

from fei.graph.validation import check_int
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.run.context import Run


@CALLBACKS.register("learning_rate")
@dataclass
class LearningRate(Callback):
    """Adds "lr" to each epoch's scores, and logs it `every` so many steps."""

    every: int | None = None

    def __post_init__(self) -> None:
        self.every = None if self.every is None else check_int(self.every, "every", 1)

    def on_batch_end(self, run: Run) -> None:
        if self.every and run.step % self.every == 0:
            run.log("lr", run.module.last_lr or 0)

    def on_epoch_end(self, run: Run) -> None:
        run.scores["lr"] = run.module.last_lr or 0
