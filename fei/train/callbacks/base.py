"""The base classes of callbacks, and their registry."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from fei.errors import BadArgument, suggest
from fei.graph.core import require
from fei.graph.validation import check_number
from fei.registry import Registry
from fei.train.run.context import Run

CALLBACKS: Registry["Callback"] = Registry("callback", homes=("fei.callbacks", "fei.trackers"))
_HIGHER_IS_BETTER = {"accuracy", "auc", "f1", "mcc", "r2", "top", "precision", "recall"}
_LOWER_IS_BETTER = {"loss", "entropy", "perplexity", "mae", "mse", "rmse", "error"}


class Callback:
    """The base class of callbacks for `fit_dataset`. Override the hooks that you need; each receives the `Run`.

    Example:
        >>> class PrintStep(fei.callbacks.Callback):
        ...     def on_batch_end(self, run):
        ...         print("step", run.step)
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> batches, sgd = [{"x": [1.0]}], fei.optim.SGD(0.25)
        >>> _ = module.fit_dataset(batches, optimizer=sgd, epochs=2, callbacks=PrintStep(), progress=False)
        step 1
        step 2
    """

    # Callbacks run in ascending order, so that trackers see every metric, and a checkpoint every callback's state.
    order: ClassVar[int] = 0

    def on_start(self, run: Run) -> None:
        """Called before the first batch. In a resumed run, `run.memory(self)` is already restored."""

    def on_epoch_start(self, run: Run) -> None:
        """Called before an epoch's first batch, or the first batch after resuming."""

    def on_batch_start(self, run: Run) -> None:
        """Called before the step on `run.inputs`."""

    def on_batch_end(self, run: Run) -> None:
        """Called after the step."""

    def on_validation_end(self, run: Run) -> None:
        """Called after the validation data, if there is any, is evaluated."""

    def on_epoch_end(self, run: Run) -> None:
        """Called after an epoch. `run.scores` is its entry in the history, and may be extended."""

    def on_log(self, run: Run, key: str, value: float) -> None:
        """Called for each `run.log`."""

    def on_end(self, run: Run) -> None:
        """Called after the last epoch, an interruption or an error."""


@dataclass
class MonitoredCallback(Callback):
    """The base class of callbacks that track the best value of one metric.

    Args:
        monitor: The metric's name. By default "val_loss", or "train_loss" without validation data.
        mode: Whether "min" or "max" is best. By default it is inferred from the name.
        min_delta: The margin by which a value must beat the best to count as an improvement.
    """

    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        is_name = isinstance(self.monitor, str | None) and not str(self.monitor).endswith(".fei")
        require(is_name, f"the first argument is the score to monitor, such as 'val_loss', not {self.monitor!r:.80}.")
        require(self.mode in (None, "min", "max"), f"mode must be 'min' or 'max', not {self.mode!r:.80}.")
        self.min_delta = check_number(self.min_delta, "min_delta", 0)
        self._sign()

    def _sign(self) -> int:
        if self.mode:
            return 1 if self.mode == "max" else -1
        words = [word for word in str(self.monitor or "loss").split("_") if word]
        for word in reversed(words):
            if {word, word.rstrip("0123456789")} & (_HIGHER_IS_BETTER | _LOWER_IS_BETTER):
                return -1 if word in _LOWER_IS_BETTER else 1
        message = f"say whether a low or a high {self.monitor} is best, with mode='min' or mode='max'"
        raise BadArgument(f"{message}, or monitor a score such as 'val_accuracy'.")

    def epochs_since_best(self, run: Run) -> int:
        """Records this epoch's value, and returns the number of epochs since the best one."""
        name = self.monitor or ("val_loss" if "val_loss" in run.scores else "train_loss")
        if name not in run.scores:
            raise BadArgument(f"there is no score named {name!r} to monitor. {suggest(name, run.scores)}")
        memory, score = run.memory(self), run.scores[name] * self._sign()
        if memory.setdefault("goal", goal := [name, self._sign()]) != goal:  # resumed with another metric or mode
            memory.pop("best", None)
        if score > memory.get("best", -math.inf) + self.min_delta:
            memory.update(goal=goal, best=score, waited=0)
        else:
            memory["waited"] = memory.get("waited", 0) + 1
        return int(memory["waited"])
