"""What a run or a session needs of a place that keeps its figures. The built-in ones are in `fei.trackers`."""

import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from fei.errors import BadArgument
from fei.registry import Registry
from fei.train.callbacks.base import Callback
from fei.train.run.context import Run

Outcome = Literal["finished", "interrupted", "failed"]


class Tracker(Callback):
    """Gets each epoch's scores and every logged figure. Pass it in `callbacks=`, or in a Session's `trackers=`.

    A subclass defines `write`, and the other methods if it needs them.
    """

    order = 1
    _in_use = False
    _early: tuple[tuple[str, float], ...] = ()
    _ended: tuple[weakref.ref[Run], Outcome] | None = None

    def open(self, folder: Path | None, memory: dict[str, Any]) -> None:
        """Before the first figure. Checkpoints save `memory` as JSON, so a resumed run finds what was left in it."""

    def rewind(self, step: int) -> None:
        """A run starts after this step, so any figures from beyond it will be written again."""

    def write(self, figures: Mapping[str, float], step: int) -> None:
        """Record some figures. In a run, `step` is the count of updates."""
        raise BadArgument(f"{type(self).__name__} must define write(figures, step).")

    def close(self, outcome: Outcome) -> None:
        """After the last figure, however the work ended."""

    def start(self, folder: Path | None, memory: dict[str, Any]) -> None:
        """`open`, for one owner at a time."""
        if self._in_use:
            raise BadArgument(f"this {type(self).__name__} is in use by another run or session. Give each its own.")
        self.open(folder, memory)
        self._in_use = True

    def finish(self, outcome: Outcome) -> None:
        """`close`, after which another owner may `start`."""
        self._in_use = False
        self.close(outcome)

    def on_start(self, run: Run) -> None:
        self._earlier_error = sys.exception()  # training may itself be started from an except block
        self.start(run.folder, run.memory(self))
        self.rewind(run.step)
        for key, value in vars(self).pop("_early", ()):
            self.on_log(run, key, value)

    def on_log(self, run: Run, key: str, value: float) -> None:
        if self._in_use:
            self.write({key: value}, run.step)
        elif self._ended and self._ended[0]() is run:  # from the on_end of a callback that goes after this one
            self.start(run.folder, run.memory(self))
            self.write({key: value}, run.step)
            self.finish(self._ended[1])
        else:  # from the on_start of a callback that goes before this one
            self._early = (*self._early, (key, value))

    def on_epoch_end(self, run: Run) -> None:
        self.write({name: float(x) for name, x in run.scores.items() if isinstance(x, SupportsFloat)}, run.step)

    def on_end(self, run: Run) -> None:
        outcome: Outcome = "finished" if run.stopped or len(run.history) >= run.epochs else "interrupted"
        if (error := sys.exception()) not in (None, self._earlier_error):
            outcome = outcome_of(error)
        self._ended = weakref.ref(run), outcome
        self.finish(outcome)


TRACKERS: Registry[Tracker] = Registry("tracker", homes=("fei.trackers",))


def outcome_of(error: BaseException | None) -> Outcome:
    """How a block ended, given what it raised."""
    return "finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
