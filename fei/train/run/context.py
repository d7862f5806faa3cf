"""A call of `fit_dataset` as callbacks see it, and the hooks that they may define."""

from __future__ import annotations

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from fei.errors import BadArgument, CheckpointError
from fei.filesystem import PathLike
from fei.formats import checkpoint
from fei.formats.checkpoint import Contents
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.train import checkpointing
from fei.train.distributed.sharding import row_count
from fei.train.run import run_dir as folders
from fei.train.run.history import History, with_earlier
from fei.train.step.metric_totals import Scorer

if TYPE_CHECKING:
    from fei.train.module import Module


class RunHooks(Protocol):
    """The part of `Callback` that a run calls."""

    order: ClassVar[int]

    def on_start(self, run: Run) -> None: ...
    def on_log(self, run: Run, key: str, value: float) -> None: ...
    def on_end(self, run: Run) -> None: ...


class Run:
    """`epoch` counts from 1, and `batch` is how many of its batches are done. `folder` is the `run_dir`, or None.

    Under MPI every rank has a run, `inputs` is its share of the batch, and only rank 0 has a `folder`.
    """

    def __init__(
        self, module: Module, epochs: int, callbacks: Iterable[RunHooks], scorer: Scorer, folder: Path | None
    ) -> None:
        self.module, self.epochs, self.scorer, self.folder = module, epochs, scorer, folder
        self.callbacks = sorted(callbacks, key=lambda callback: callback.order)
        self.world = module.steps.world
        self.history = History()
        self.epoch, self.batch = 1, 0
        self.inputs: Mapping[str, Array] = {}
        self.scores: dict[str, float] = {}
        self.stopped = False
        self.order_of_data: Mapping[str, Any] = {}  # what a position within an epoch depends on
        self.memories: dict[str, dict[str, Any]] = {}
        self._keys: dict[int, str] = {}
        seen: Counter[str] = Counter()
        for callback in self.callbacks:
            seen[kind := type(callback).__qualname__] += 1
            self._keys[id(callback)] = f"{kind} {seen[kind]}"
        self._log_size = 0
        self._held: list[tuple[str, float]] | None = None  # figures logged before every tracker has started

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Calls `on_start` in order, and at last `on_end` in the same order, for all that started."""
        begun = []
        try:
            held = self._held = []
            for callback in self.callbacks:
                callback.on_start(self)
                begun.append(callback)
            self._held = None
            for key, number in held:
                self.log(key, number)
            yield
        finally:
            with contextlib.ExitStack() as stack:  # so that one failure does not skip the others
                for callback in reversed(begun):
                    stack.callback(callback.on_end, self)

    @property
    def step(self) -> int:
        """The module's count of updates."""
        return self.module.num_updates

    @property
    def rank(self) -> int:
        """This process's number under MPI, and otherwise 0."""
        return self.world.rank

    @property
    def rows(self) -> int:
        """How many rows the last batch had, on all ranks together."""
        return self.module.steps.last_rows if self.world.size > 1 else row_count(self.inputs)

    def combined(self, scorer: Scorer) -> Scorer:
        """Every rank's totals together. All ranks must ask at once."""
        if self.world.size == 1:
            return scorer
        whole, (first, *others) = copy.copy(scorer), self.world.collect(scorer.state())
        whole.restore(first)
        for state in others:
            whole.add_totals(state)
        return whole

    def stop(self) -> None:
        """End training after the current batch or epoch."""
        self.stopped = True

    def memory(self, callback: RunHooks) -> dict[str, Any]:
        """A dict for a callback's state. It starts empty in each new run, and checkpoints save it as JSON."""
        return self.memories.setdefault(self._keys[id(callback)], {})

    def log(self, key: str, value: float) -> None:
        """Record a figure of your own at this step, in log.jsonl and in every tracker."""
        number = as_figure(key, value)
        if self._held is not None:
            self._held.append((key, number))
            return
        if self.folder:
            record = {"step": self.step, "epoch": self.epoch, "key": key, "value": number}
            self._log_size = folders.append_line(self.folder / folders.LOG, record)
        for callback in self.callbacks:
            callback.on_log(self, key, number)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint that also holds this run's position. Every rank calls it, and rank 0 writes."""
        self._save(path, earlier=0)

    def _save(self, path: PathLike, earlier: int) -> None:
        """The scores of so many `earlier` epochs are left to metrics.jsonl."""
        totals = self.combined(self.scorer).state() if self.batch else {}
        if self.rank == 0:
            with self.module.binding.lock:
                checkpoint.write(path, self._capture(totals, earlier))

    def follow_rank_0(self) -> None:
        """Take up rank 0's weights, optimizer state and position. It alone keeps the totals so far."""
        contents = self.world.broadcast(self._capture({}) if self.rank == 0 else Contents())
        if self.rank:
            self._take_up(contents, checkpointing.matching_params(self.module, contents, "rank 0's module"))

    def _capture(self, totals: Mapping[str, Array], earlier: int = 0) -> Contents:
        contents = checkpointing.capture(self.module)
        contents.add("totals", totals)
        contents.document["run"] = {
            "history": self.history[earlier:],
            "earlier_epochs": earlier,
            "batch": self.batch,
            "data": self.order_of_data,
            "callbacks": self.memories,
            "log_size": self._log_size,
        }
        return contents

    def _take_up(self, contents: Contents, params: Mapping[str, Array]) -> None:
        saved, steps = contents.document["run"], self.module.preprocessing
        checkpointing.restore(self.module, contents, params)
        self.module.preprocessing = steps or self.module.preprocessing
        self.history, self.batch, self.memories = History(saved["history"]), saved["batch"], saved["callbacks"]
        self.epoch, self._log_size = len(self.history) + 1, saved["log_size"]
        self.scores = self.history[-1] if self.history else {}

    def resume(self, path: Path) -> None:
        """Take up the state and position in a checkpoint. If it does not fit, nothing changes."""
        contents = checkpoint.read(path)
        if (saved := contents.document.get("run")) is None:
            raise CheckpointError(f"{path} holds a module, but no run to resume. Load it, and choose another folder.")
        params = checkpointing.matching_params(self.module, contents, path)
        if saved["batch"]:
            if saved["data"] != self.order_of_data:
                message = f"{path} stopped within an epoch of data with {saved['data']}, not {self.order_of_data}."
                raise CheckpointError(f"{message} Finish that epoch with the same data before changing it.")
            self.scorer.restore(contents.group("totals"))
        steps, before = self.module.preprocessing, contents.document["preprocessing"]
        if steps and before and steps.get("classes") != before.get("classes"):
            raise CheckpointError(f"{path} was trained on other classes than this data has.")
        saved["history"] = with_earlier(saved["history"], saved.get("earlier_epochs", 0), path.parent)
        self._take_up(contents, params)
        log = path.parent / folders.LOG
        if log.exists() and log.stat().st_size > self._log_size:
            os.truncate(log, self._log_size)  # the steps after the checkpoint will be logged again


def as_figure(key: str, value: Any) -> float:
    """One number to log."""
    array = np.asarray(value)
    if not isinstance(key, str) or array.size != 1 or array.dtype.kind not in "fiub":
        raise BadArgument(f"log takes a name and one number, not {key!r:.80} and {value!r:.80}.", location=user_line())
    return float(array.item())
