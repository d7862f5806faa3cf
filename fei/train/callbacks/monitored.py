"""Callbacks that act on how a score develops: checkpoints, early stopping and lowering the rate."""

import bisect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fei.errors import BadArgument, Diverged, suggest
from fei.filesystem import duplicate
from fei.formats.checkpoint import LATEST
from fei.graph.core import require
from fei.graph.validation import check_int, check_number
from fei.train.run.context import CALLBACKS, Callback, Run
from fei.train.run.history import RECENT
from fei.train.run.run_dir import BEST, numbered, numbered_name
from fei.train.step.divergence import RATE_HINT

_HIGHER_IS_BETTER = {"accuracy", "auc", "f1", "top", "precision", "recall"}
_LOWER_IS_BETTER = {"loss", "entropy", "perplexity", "mae", "mse", "rmse", "error"}


@dataclass
class Watcher(Callback):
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


@CALLBACKS.register("early_stopping")
@dataclass(kw_only=True)
class EarlyStopping(Watcher):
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


@CALLBACKS.register("reduce_on_plateau")
@dataclass(kw_only=True)
class ReduceOnPlateau(Watcher):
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


@CALLBACKS.register("checkpoint")
@dataclass(kw_only=True)
class Checkpoint(Watcher):
    """Writes last.fei to the run's folder after each epoch, and `every` so many steps. `run_dir` alone gives one.

    With `best`, best.fei is the epoch with the best score. With `keep`, that many of the latest stay as step-N.fei.
    """

    order = 2
    best: bool = True
    keep: int = 0
    every: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep = check_int(self.keep, "keep", 0)
        self.every = None if self.every is None else check_int(self.every, "every", 1)
        self._kept: list[Path] = []

    def on_start(self, run: Run) -> None:
        require(run.folder or run.rank, "a Checkpoint callback needs a run_dir to write to.")
        run.memory(self).setdefault("not_finite", _not_finite(run))
        self._kept = numbered(run.folder) if run.folder else []

    def on_batch_end(self, run: Run) -> None:
        if self.every and run.step % self.every == 0:
            self.save(run)

    def on_epoch_end(self, run: Run) -> None:
        self.save(run, is_best=self.best and self.epochs_since_best(run) == 0)

    def save(self, run: Run, is_best: bool = False) -> None:
        """Write the checkpoints that are due, unless the last update has ruined the weights."""
        if ruined := [name for name in _not_finite(run) if name not in run.memory(self)["not_finite"]]:
            message = f"{ruined[0]} holds NaN or infinity after step {run.step}, so no checkpoint was written."
            raise Diverged(f"{message} {RATE_HINT}")
        folder = run.folder or Path()
        # last.fei comes last: if the process dies before it, the resumed run writes the others again.
        first, *others = [*[BEST] * is_best, *[numbered_name(run.step)] * bool(self.keep), LATEST]
        run._save(folder / first, earlier=max(0, len(run.history) - RECENT))
        if run.rank:
            return
        for name in others:
            duplicate(folder / first, folder / name)
        if self.keep:
            newest = folder / numbered_name(run.step)
            start, end = bisect.bisect_left(self._kept, newest), bisect.bisect_right(self._kept, newest)
            self._kept[start:end] = [newest]
            while len(self._kept) > self.keep:
                self._kept.pop(0).unlink(missing_ok=True)


def _not_finite(run: Run) -> list[str]:
    parameters = run.module.binding.parameters
    return [name for name, each in parameters.items() if not np.isfinite(each.buffer.view()).all()]
