"""The epoch loop."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fei.errors import BadArgument, BadInput, DataError, ShapeNotAgree
from fei.filesystem import PathLike
from fei.formats.checkpoint import LATEST
from fei.graph.core import require
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.optim import Optimizer
from fei.train import checkpointing
from fei.train.batches import MakeBinding, every_row, order_of, warn_if_replayed
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.callbacks.checkpoint import Checkpoint
from fei.train.callbacks.tracker import Tracker
from fei.train.distributed.communicator import Communicator, init_communicator
from fei.train.distributed.sharding import own_batches
from fei.train.run import run_dir as folders
from fei.train.run.context import Run
from fei.train.run.history import RECENT, History, plotting
from fei.train.run.signals import Interruptions
from fei.train.step.divergence import diverged
from fei.train.step.metric_totals import MetricsLike, Scorer

if TYPE_CHECKING:
    from fei.train.module import Module
    from fei.train.run.progress import Display

CallbacksLike = Callback | str | Iterable[Callback | str]
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


@dataclass
class Loop:
    """What every epoch does. See `Module.fit_dataset`."""

    module: Module
    train: Iterable[Any]
    val: Iterable[Any] | None
    optimizer: Optimizer
    metrics: MetricsLike
    make_binding: MakeBinding | None

    def fit(
        self, epochs: int, callbacks: CallbacksLike, progress: bool, run_dir: PathLike | None, resume: bool
    ) -> History:
        """Train up to the end of epoch number `epochs`."""
        from fei.train.run.progress import Display

        epochs, hooked, world = check_int(epochs, "epochs", 1), _as_callbacks(callbacks), init_communicator()
        require(not isinstance(resume, str | os.PathLike), "resume is True or False. Give the folder as run_dir.")
        require(run_dir is not None or not resume or world.rank, "resume needs the run_dir that holds the run.")
        hooked = [each for each in hooked if world.rank == 0 or not isinstance(each, Tracker)]
        display = Display(epochs, progress and world.rank == 0)
        self.metrics = list(self.metrics) if isinstance(self.metrics, Iterator) else self.metrics
        with Interruptions() as signals, world.abort_on_error(), contextlib.ExitStack() as stack:
            self.module.steps.world, world.is_leaving = world, False
            stack.callback(setattr, self.module.steps, "world", Communicator())
            scorer = self.module.steps.scorer(self.metrics)
            world.agree(self._settings(epochs, hooked, scorer))
            (saves,) = world.largest(world.rank == 0 and run_dir is not None)
            if saves and not any(isinstance(each, Checkpoint) for each in hooked):
                hooked.append(Checkpoint())
            folder = None if run_dir is None or world.rank else stack.enter_context(folders.holding(run_dir))
            run = Run(self.module, epochs, hooked, scorer, folder)
            self._prepare(run, resume, display)
            with run.started(), plotting(run.history, folder) as plot:
                while len(run.history) < epochs and not _must_stop(run, signals):
                    run.epoch, started = len(run.history) + 1, time.monotonic()
                    if self._train_epoch(run, display, signals):
                        with _training_kept(run):
                            self._end_epoch(run)
                        plot()
                        display.epoch_done(run.scores, time.monotonic() - started)
                    elif saves:
                        _save(run)
                if saves and len(run.history) > RECENT:
                    run.save((folder or Path()) / LATEST)  # this time with the whole history
                if folder and signals.pending and (folder / LATEST).exists():
                    display.say(f"stopped after step {run.step}, and saved to {folder / LATEST}")
            _must_stop(run, signals)  # no rank may leave, and so have the others killed, while rank 0 still writes
            world.is_leaving = bool(signals.pending)
        return run.history

    def _settings(self, epochs: int, callbacks: Iterable[Callback], scorer: Scorer) -> dict[str, object]:
        """What decides which messages the ranks send each other."""
        return {
            "epochs": epochs,
            "val": self.val is None,
            "metrics": sorted(scorer.metrics),
            "the parameters that they train": [
                (name, x.buffer.type) for name, x in self.module.binding.trained.items()
            ],
            "how often they save": [each.every for each in callbacks if isinstance(each, Checkpoint) and each.every],
        }

    def _prepare(self, run: Run, resume: bool, display: Display) -> None:
        if run.folder:
            folders.make_way(run.folder, resume)
        self.module.preprocessing = getattr(self.train, "preprocessing", None) or self.module.preprocessing
        run.order_of_data = order_of(self.train)
        if run.folder and resume and (run.folder / LATEST).exists():
            run.resume(run.folder / LATEST)
            if len(run.history) < run.epochs:
                warn_if_replayed(self.train)
                display.say(f"resuming in epoch {run.epoch}, after step {run.step}")
        if run.folder:
            folders.write_lines(run.folder / folders.METRICS, run.history)
        if run.world.size > 1:
            run.follow_rank_0()

    def _train_epoch(self, run: Run, display: Display, signals: Interruptions) -> bool:
        """Gives whether it reached the end of the data."""
        module = self.module
        if not run.batch:
            run.scorer = module.steps.scorer(self.metrics)
        _call(run, "on_epoch_start")
        before, after = _hooks(run, "on_batch_start"), _hooks(run, "on_batch_end")
        batches = own_batches(
            module.binding.inputs,
            run.world,
            self.train,
            self.make_binding,
            "the training data",
            run.epoch - 1,
            run.batch,
        )
        bar = display.bar(run.epoch, self.train, run.batch, run.scorer.running_scores)
        with bar as advance, contextlib.closing(batches):
            for arrays in batches:
                run.inputs = arrays
                for hook in before:
                    hook(run)
                train_on(module, run.inputs, self.optimizer, run.scorer)
                run.batch += 1
                for hook in after:
                    hook(run)
                advance()
                if _must_stop(run, signals):
                    return False
        return True

    def _end_epoch(self, run: Run) -> None:
        scores = run.combined(run.scorer).scores()
        run.scores = {"epoch": run.epoch} | {f"train_{name}": value for name, value in scores.items()}
        if self.val is not None:
            run.scores |= {f"val_{name}": value for name, value in self._validate(run).items()}
        self.module.scores = {name: value for name, value in run.scores.items() if name != "epoch"}
        if self.val is not None:
            _call(run, "on_validation_end")
        run.history.append(run.scores)
        run.batch = 0
        _call(run, "on_epoch_end")
        if run.folder:
            folders.append_line(run.folder / folders.METRICS, run.scores)

    def _validate(self, run: Run) -> dict[str, float]:
        module, scorer, cause = self.module, self.module.steps.scorer(self.metrics), ""
        batches = every_row(self.val, module.steps.rows_to_score, self.make_binding)
        for arrays in own_batches(module.binding.inputs, run.world, batches, self.make_binding, "the validation data"):
            if arrays:
                scorer.add(arrays, found := module.steps.score(arrays))
                if not cause and not math.isfinite(found[module.objective]):
                    cause = module.steps.cause(arrays, train=False)
        scores = run.combined(scorer).scores()
        if not math.isfinite(scores["loss"]):
            raise diverged(f"the validation loss is {scores['loss']} after step {run.step}.", cause, run.world)
        return scores


def train_on(module: Module, arrays: Mapping[str, Array], optimizer: Optimizer, scorer: Scorer) -> None:
    """One update on a prepared batch, whose results are added to the scorer's totals."""
    require(optimizer is not None, "expected an optimizer, such as fei.optim.Adam(1e-3), not None.")
    # A metric sees the outputs only after the update, so its first batch must be one that can be taken back.
    is_tried = module.steps.tried_metrics.issuperset(scorer.metrics)
    with contextlib.nullcontext() if is_tried else checkpointing.undone_on_error(module):
        found = module.steps.train(arrays, optimizer, adds=False, wants_outputs=bool(scorer.metrics))
        if found:  # a rank's share of a batch may be empty
            scorer.add(arrays, found)
    module.steps.tried_metrics.update(scorer.metrics)


def _must_stop(run: Run, signals: Interruptions) -> bool:
    """A callback or a signal may reach one rank a step before another, so all take the first that does."""
    if run.world.size > 1:
        stopped, pending = run.world.largest(run.stopped, signals.pending)
        run.stopped, signals.pending = bool(stopped), signals.pending or pending
        return bool(stopped or pending)
    return bool(run.stopped or signals.pending)


def _save(run: Run) -> None:
    next(each for each in run.callbacks if isinstance(each, Checkpoint)).save(run)


@contextlib.contextmanager
def _training_kept(run: Run) -> Iterator[None]:
    """A mistake in the validation data or in a callback's settings must not cost the epoch before it."""
    done, batch, memories = len(run.history), run.batch, copy.deepcopy(run.memories)
    try:
        yield
    except (BadArgument, BadInput, DataError, ShapeNotAgree):
        if run.folder and run.world.size == 1:
            del run.history[done:]
            run.batch, run.memories = batch, memories
            _save(run)
        raise


def _hooks(run: Run, name: str) -> list[Callable[[Run], None]]:
    return [getattr(callback, name) for callback in run.callbacks]


def _call(run: Run, name: str) -> None:
    for hook in _hooks(run, name):
        hook(run)


def _as_callbacks(given: CallbacksLike) -> list[Callback]:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    callbacks = [CALLBACKS.build(each, {}) if isinstance(each, str) else each for each in listed]
    for each in callbacks:
        if not isinstance(each, Callback):
            message = f"expected a callback, such as fei.callbacks.EarlyStopping(), not {each!r:.80}."
            raise BadArgument(message, location=user_line())
        for name in dir(type(each)):
            if name.startswith("on_") and name not in _HOOKS and callable(getattr(each, name)):
                message = f"{type(each).__name__}.{name} would never be called. The hooks are {', '.join(_HOOKS)}."
                raise BadArgument(message, location=user_line())
    count = sum(isinstance(each, Checkpoint) for each in callbacks)
    require(count <= 1, "give one Checkpoint callback. It can keep the last, the best and the latest few at once.")
    return callbacks
