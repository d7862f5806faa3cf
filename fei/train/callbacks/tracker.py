"""The interface of experiment trackers. The built-in ones are in `fei.trackers`."""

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
    """The base class of experiment trackers, which receive each epoch's metrics and every logged scalar.

    Pass one in `callbacks=`, or in a Session's `trackers=`. A subclass defines `write`, and optionally `open`, `rewind`
    and `close`.

    Example:
        >>> class Printer(fei.trackers.Tracker):
        ...     def write(self, figures, step):
        ...         print(step, figures)
        >>> with fei.Session("run", trackers=Printer()) as session:
        ...     session.log("loss", 0.5)
        1 {'loss': 0.5}
    """

    order = 1
    _in_use = False
    _early: tuple[tuple[str, float], ...] = ()
    _ended: tuple[weakref.ref[Run], Outcome] | None = None

    def open(self, folder: Path | None, memory: dict[str, Any]) -> None:
        """Called before the first `write`. Checkpoints save `memory` as JSON, and a resumed run gets it back."""

    def rewind(self, step: int) -> None:
        """Called when a run starts after `step`. Any values of later steps will be written again."""

    def write(self, figures: Mapping[str, float], step: int) -> None:
        """Records scalars by name. In a run, `step` is the number of updates so far."""
        raise BadArgument(f"{type(self).__name__} must define write(figures, step).")

    def close(self, outcome: Outcome) -> None:
        """Called after the last `write`, with "finished", "interrupted" or "failed"."""

    def start(self, folder: Path | None, memory: dict[str, Any]) -> None:
        """Calls `open`, or raises if another run or session is using this tracker."""
        if self._in_use:
            raise BadArgument(f"this {type(self).__name__} is in use by another run or session. Give each its own.")
        self.open(folder, memory)
        self._in_use = True

    def finish(self, outcome: Outcome) -> None:
        """Calls `close`, and frees the tracker for another run or session."""
        self._in_use = False
        self.close(outcome)

    def on_start(self, run: Run) -> None:
        self._earlier_error = sys.exception()  # training may itself be started from an except block
        self.start(run.folder, run.memory(self))
        self.rewind(run.step)
        early, self._early = self._early, ()
        for key, value in early:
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
    """The outcome of a block that raised `error`, or None."""
    return "finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
