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
_HIGHER_IS_BETTER = {"accuracy", "auc", "f1", "top", "precision", "recall"}
_LOWER_IS_BETTER = {"loss", "entropy", "perplexity", "mae", "mse", "rmse", "error"}


class Callback:
    """Something that watches or steers `fit_dataset`. Define the hooks that you need."""

    # Lower goes first, so that trackers see every score, and a checkpoint every callback's state.
    order: ClassVar[int] = 0

    def on_start(self, run: Run) -> None:
        """Before the first batch. `run.memory(self)` already holds what a resumed run had saved."""

    def on_epoch_start(self, run: Run) -> None:
        """Before an epoch's first batch, or the first after resuming."""

    def on_batch_start(self, run: Run) -> None:
        """Before the step on `run.inputs`."""

    def on_batch_end(self, run: Run) -> None:
        """After that step."""

    def on_validation_end(self, run: Run) -> None:
        """After the validation data is scored, if there is any."""

    def on_epoch_end(self, run: Run) -> None:
        """`run.scores` is now the epoch's entry in the history, and may be added to."""

    def on_log(self, run: Run, key: str, value: float) -> None:
        """After anyone calls `run.log`."""

    def on_end(self, run: Run) -> None:
        """After the last epoch, an interruption or an error."""


@dataclass
class MonitoredCallback(Callback):
    """Follows the score named `monitor`, which by default is "val_loss", or "train_loss" without validation.

    `mode` says whether "min" or "max" is best, where the name does not. A gain must exceed `min_delta` to count.
    """

    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        named = isinstance(self.monitor, str | None) and not str(self.monitor).endswith(".fei")
        require(named, f"the first argument is the score to monitor, such as 'val_loss', not {self.monitor!r:.80}.")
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
        raise BadArgument(
            f"say whether a low or a high {self.monitor} is best, with mode='min' or mode='max', "
            "or monitor a score such as 'val_accuracy'."
        )

    def epochs_since_best(self, run: Run) -> int:
        """Note the epoch's score. Gives 0 if it is the best so far."""
        name = self.monitor or ("val_loss" if "val_loss" in run.scores else "train_loss")
        if name not in run.scores:
            raise BadArgument(f"there is no score named {name!r} to monitor. {suggest(name, run.scores)}")
        memory, score = run.memory(self), run.scores[name] * self._sign()
        if memory.setdefault("goal", goal := [name, self._sign()]) != goal:  # resumed with another score or mode
            memory.pop("best", None)
        if score > memory.get("best", -math.inf) + self.min_delta:
            memory.update(goal=goal, best=score, waited=0)
        else:
            memory["waited"] = memory.get("waited", 0) + 1
        return int(memory["waited"])
