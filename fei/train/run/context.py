"""`Run`: the state of one `fit_dataset` call, which callbacks receive."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol

import numpy as np
from typing_extensions import TypeVar

from fei.errors import BadArgument, CheckpointError
from fei.filesystem import PathLike
from fei.formats import checkpoint
from fei.formats.checkpoint import Contents
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.train import checkpointing
from fei.train.accumulation import BatchGroup
from fei.train.distributed.sharding import row_count
from fei.train.feature_cache import FeatureCache, fed
from fei.train.run import run_dir
from fei.train.run.history import History, with_earlier
from fei.train.state import ModuleState
from fei.train.step.metric_totals import Scorer

ModuleT = TypeVar("ModuleT", bound=ModuleState, default=Any)


class RunHooks(Protocol):
    """The part of `Callback` that a run calls."""

    order: ClassVar[int]

    def on_start(self, run: Run) -> None: ...
    def on_log(self, run: Run, key: str, value: float) -> None: ...
    def on_end(self, run: Run) -> None: ...


class Run(Generic[ModuleT]):
    """The state of one `fit_dataset` call, which every hook of a callback receives. Each MPI rank has its own.

    Attributes:
        module: The `Module` in training.
        epochs: The total number of epochs.
        epoch: The current epoch, counted from 1.
        batch: The number of completed batches in this epoch.
        inputs: The current batch by name. Under MPI, this rank's shard.
        updates: Whether the current batch ends with an update. With `accumulate`, only a group's last does.
        scores: The metric values of the latest epoch.
        history: Those of every completed epoch.
        folder: The `run_dir`. It is None without one, and on all ranks but 0.

    Example:
        >>> class StopAtTwo(fei.callbacks.Callback):
        ...     def on_epoch_end(self, run):
        ...         if run.epoch == 2:
        ...             run.stop()
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> batches, sgd = [{"x": [1.0]}], fei.optim.SGD(0.25)
        >>> len(module.fit_dataset(batches, optimizer=sgd, epochs=5, callbacks=StopAtTwo(), progress=False))
        2
    """

    def __init__(
        self, module: ModuleT, epochs: int, callbacks: Iterable[RunHooks], scorer: Scorer, folder: Path | None
    ) -> None:
        self.module, self.epochs, self.scorer, self.folder = module, epochs, scorer, folder
        self.callbacks = sorted(callbacks, key=lambda callback: callback.order)
        self.world = module.data_parallel.world
        self.history = History()
        self.epoch, self.batch = 1, 0
        self.inputs: Mapping[str, Array] = {}
        self.updates = True
        self.group = BatchGroup()
        self.features = FeatureCache(module)
        self.scores: dict[str, float] = {}
        self.stopped = False
        self.data_ordering: Mapping[str, Any] = {}  # the settings that a mid-epoch position depends on
        self.callback_states: dict[str, dict[str, Any]] = {}
        self.callback_arrays: dict[str, dict[str, Array]] = {}
        self._keys = dict(zip(map(id, self.callbacks), state_keys(self.callbacks), strict=True))
        self._log_size = 0
        self._pending_logs: list[tuple[str, float]] | None = None  # scalars logged before all trackers have started

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Calls each callback's `on_start`, and on exit `on_end`, in the same order, for those that started."""
        started = []
        try:
            pending = self._pending_logs = []
            for callback in self.callbacks:
                callback.on_start(self)
                started.append(callback)
            self._pending_logs = None
            for key, number in pending:
                self.log(key, number)
            yield
        finally:
            with contextlib.ExitStack() as stack:  # so that one failure does not skip the others
                for callback in reversed(started):
                    stack.callback(callback.on_end, self)

    @property
    def step(self) -> int:
        """The number of optimizer updates so far."""
        return self.module.num_updates

    @property
    def rank(self) -> int:
        """This process's MPI rank, or 0."""
        return self.world.rank

    @property
    def rows(self) -> int:
        """The number of samples in the last batch, summed over all ranks."""
        return self.module.data_parallel.global_batch_size if self.world.size > 1 else row_count(fed(self.inputs))

    def combined(self, scorer: Scorer) -> Scorer:
        """Returns the totals of all ranks. This is a collective operation."""
        if self.world.size == 1:
            return scorer
        total, (first, *others) = copy.copy(scorer), self.world.all_gather(scorer.state())
        total.restore(first)
        for state in others:
            total.add_totals(state)
        return total

    def stop(self) -> None:
        """Ends training after the current batch or epoch."""
        self.stopped = True

    def memory(self, callback: RunHooks) -> dict[str, Any]:
        """Returns a callback's state: a dict that starts empty in a new run, and that checkpoints save as JSON."""
        return self.callback_states.setdefault(self._keys[id(callback)], {})

    def arrays(self, callback: RunHooks) -> dict[str, Array]:
        """Returns a callback's arrays by name. Like `memory`, they start empty, and checkpoints save them."""
        return self.callback_arrays.setdefault(self._keys[id(callback)], {})

    def log(self, key: str, value: float) -> None:
        """Logs the scalar `value` under `key` at the current step, to log.jsonl and to every tracker."""
        number = as_scalar(key, value)
        if self._pending_logs is not None:
            self._pending_logs.append((key, number))
            return
        if self.folder:
            record = {"step": self.step, "epoch": self.epoch, "key": key, "value": number}
            self._log_size = run_dir.append_line(self.folder / run_dir.LOG, record)
        for callback in self.callbacks:
            callback.on_log(self, key, number)

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint with the run's position to `path`. Every rank must call it, and rank 0 writes."""
        self._save(path, earlier=0)

    def _save(self, path: PathLike, earlier: int) -> None:
        """Like `save`, but omits the first `earlier` epochs of the history, which metrics.jsonl holds."""
        totals = self.combined(self.scorer).state() if self.batch else {}
        if self.rank == 0:
            with self.module.binding.lock:
                checkpoint.write(path, self._capture(totals, earlier))

    def sync_from_rank_0(self) -> None:
        """Broadcasts rank 0's parameters, optimizer state and position. Metric totals stay on rank 0."""
        contents = self.world.broadcast(self._capture({}) if self.rank == 0 else Contents())
        if self.rank:
            self._restore(contents, checkpointing.matching_params(self.module, contents, "rank 0's module"))

    def _capture(self, totals: Mapping[str, Array], earlier: int = 0) -> Contents:
        contents = checkpointing.capture(self.module)
        contents.add("totals", totals)
        for key, arrays in self.callback_arrays.items():
            contents.add(f"callback/{key}", arrays)
        contents.document["run"] = {
            "history": self.history[earlier:],
            "earlier_epochs": earlier,
            "batch": self.batch,
            "group": dataclasses.asdict(self.group),
            "backbone_changed": self.features.backbone_changed(within_epoch=self.batch > 0),
            "data": self.data_ordering,
            "callbacks": self.callback_states,
            "log_size": self._log_size,
        }
        return contents

    def _restore(self, contents: Contents, params: Mapping[str, Array]) -> None:
        saved, preprocessing = contents.document["run"], self.module.preprocessing
        checkpointing.restore(self.module, contents, params)
        self.module.preprocessing = preprocessing or self.module.preprocessing
        self.history, self.batch, self.callback_states = History(saved["history"]), saved["batch"], saved["callbacks"]
        self.callback_arrays = {key: contents.group(f"callback/{key}") for key in self._keys.values()}
        self.epoch, self._log_size = len(self.history) + 1, saved["log_size"]
        self.group, self.features.is_off = BatchGroup(**saved.get("group", {})), saved.get("backbone_changed", False)
        self.scores = self.history[-1] if self.history else {}

    def resume(self, path: Path) -> None:
        """Restores the state and the position from a checkpoint. If it does not match, nothing changes."""
        contents = checkpoint.read(path)
        if (saved := contents.document.get("run")) is None:
            raise CheckpointError(f"{path} holds a module, but no run to resume. Load it, and choose another folder.")
        params = checkpointing.matching_params(self.module, contents, path)
        if saved["batch"]:
            if saved["data"] != self.data_ordering:
                message = f"{path} stopped within an epoch of data with {saved['data']}, not {self.data_ordering}."
                raise CheckpointError(f"{message} Finish that epoch with the same data before changing it.")
            self.scorer.restore(contents.group("totals"))
        preprocessing, before = self.module.preprocessing, contents.document["preprocessing"]
        if preprocessing and before and preprocessing.get("classes") != before.get("classes"):
            raise CheckpointError(f"{path} was trained on other classes than this data has.")
        saved["history"] = with_earlier(saved["history"], saved.get("earlier_epochs", 0), path.parent)
        self._restore(contents, params)
        log = path.parent / run_dir.LOG
        if log.exists() and log.stat().st_size > self._log_size:
            os.truncate(log, self._log_size)  # the steps after the checkpoint will be logged again


def as_scalar(key: str, value: Any) -> float:
    """Validates a value to log, and converts it to a float."""
    array = np.asarray(value)
    if not isinstance(key, str) or array.size != 1 or array.dtype.kind not in "fiub":
        raise BadArgument(f"log takes a name and one number, not {key!r:.80} and {value!r:.80}.", location=user_line())
    return float(array.item())


def state_keys(callbacks: Iterable[object]) -> Iterator[str]:
    """Yields each callback's key in a checkpoint: its class name and its number among those of that class."""
    counts: Counter[str] = Counter()
    for callback in callbacks:
        counts[kind := type(callback).__qualname__] += 1
        yield f"{kind} {counts[kind]}"
