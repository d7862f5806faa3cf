"""The training loop behind `Module.fit_dataset`."""

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fei.data.dataset import Dataset
from fei.errors import BadArgument, BadInput, DataError, ShapeError, abbreviate
from fei.filesystem import PathLike, remove
from fei.formats.checkpoint import FINAL, LATEST
from fei.graph.core import require
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.optim import Optimizer
from fei.train import checkpointing
from fei.train.accumulation import BatchGroup
from fei.train.batches import MakeBinding, inference_batches, ordering_of, warn_if_replayed
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.callbacks.checkpoint import Checkpoint
from fei.train.callbacks.tracker import Tracker
from fei.train.distributed.communicator import init_communicator
from fei.train.distributed.sharding import rank_batches
from fei.train.feature_cache import FeatureCache, fed
from fei.train.run.context import Run
from fei.train.run.history import RECENT_EPOCHS, History, plotting
from fei.train.run.progress import ProgressDisplay
from fei.train.run.run_dir import METRICS, append_line, locked, prepare, write_lines
from fei.train.run.signals import DeferredSignals
from fei.train.state import ModuleState, across_ranks, for_inference
from fei.train.step.divergence import diverged
from fei.train.step.memory_estimate import checking_memory
from fei.train.step.metric_totals import MetricsLike, Scorer

CallbacksLike = Callback | str | Iterable[Callback | str]
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


@dataclass
class FitLoop:
    """The arguments of one `fit_dataset` call, and the loop over its epochs and batches."""

    module: ModuleState
    train: Iterable[Any]
    val: Iterable[Any] | None
    optimizer: Optimizer
    metrics: MetricsLike
    make_binding: MakeBinding | None
    accumulate: int
    cache_bytes: int

    def fit(
        self, epochs: int, callbacks: CallbacksLike, progress: bool, run_dir: PathLike | None, resume: bool
    ) -> History:
        """Trains until `epochs` epochs are complete, counting those of a resumed run."""
        epochs, hooks, world = check_int(epochs, "epochs", 1), _as_callbacks(callbacks), init_communicator()
        self.accumulate = check_int(self.accumulate, "accumulate", 1)
        cache_bytes = check_int(self.cache_bytes, "cache_bytes", 0)
        require(not isinstance(resume, str | os.PathLike), "resume is True or False. Give the folder as run_dir.")
        require(run_dir is not None or not resume or world.rank, "resume needs the run_dir that holds the run.")
        hooks = [hook for hook in hooks if world.rank == 0 or not isinstance(hook, Tracker)]
        display = ProgressDisplay(epochs, progress and world.rank == 0)
        self.metrics = list(self.metrics) if isinstance(self.metrics, Iterator) else self.metrics
        with DeferredSignals() as signals, world.abort_on_error(), contextlib.ExitStack() as stack:
            world.is_stopping = False
            stack.enter_context(across_ranks(self.module, world))
            scorer = self.module.steps.scorer(self.metrics)
            world.check_same(self._collective_settings(epochs, hooks, scorer))
            (saves,) = world.all_reduce_max(world.rank == 0 and run_dir is not None)
            if saves and not any(isinstance(hook, Checkpoint) for hook in hooks):
                hooks.append(Checkpoint())
            folder = None if run_dir is None or world.rank else stack.enter_context(locked(run_dir))
            run = Run(self.module, epochs, hooks, scorer, folder)
            # A saved run may be extended, and must then have computed its first epoch in the same way.
            if (epochs > 1 or saves) and world.size == 1 and self.make_binding is None:
                run.features = FeatureCache(self.module, cache_bytes, display)
            self._prepare(run, resume, display)
            stack.callback(lambda: run.group.discard(self.module))
            with run.started(), plotting(run.history, folder) as plot:
                while len(run.history) < epochs and not _must_stop(run, signals):
                    run.epoch, started = len(run.history) + 1, time.monotonic()
                    if folder:
                        remove(folder / FINAL)  # the run goes on
                    if self._train_epoch(run, display, signals):
                        with _checkpoint_on_user_error(run):
                            self._end_epoch(run)
                        plot()
                        display.epoch_done(run.scores, time.monotonic() - started)
                    elif saves:
                        _save(run)
                if saves and len(run.history) > RECENT_EPOCHS:
                    run.save((folder or Path()) / LATEST)  # this time with the whole history
                if folder and signals.pending and (folder / LATEST).exists():
                    display.message(f"stopped after step {run.step}, and saved to {folder / LATEST}")
            _must_stop(run, signals)  # a barrier: a rank that exits gets rank 0 killed while it still writes
            world.is_stopping = bool(signals.pending)
        return run.history

    def _collective_settings(self, epochs: int, callbacks: Iterable[Callback], scorer: Scorer) -> dict[str, object]:
        """The settings that determine the sequence of collectives, and must match on all ranks."""
        return {
            "epochs": epochs,
            "accumulate": self.accumulate,
            "val": self.val is None,
            "metrics": sorted(scorer.metrics),
            "the parameters that they train": [(x.name, x.buffer.type) for x in self.module.binding.trained.values()],
            "how often they save": [hook.every for hook in callbacks if isinstance(hook, Checkpoint) and hook.every],
        }

    def _prepare(self, run: Run, resume: bool, display: ProgressDisplay) -> None:
        if run.folder:
            prepare(run.folder, resume)
        self.module.preprocessing = getattr(self.train, "preprocessing", None) or self.module.preprocessing
        run.data_ordering = ordering_of(self.train)
        if run.folder and resume and (run.folder / LATEST).exists():
            run.resume(run.folder / LATEST)
            if len(run.history) < run.epochs:
                warn_if_replayed(self.train)
                display.message(f"resuming in epoch {run.epoch}, after step {run.step}")
        if run.folder:
            write_lines(run.folder / METRICS, run.history)
        if run.world.size > 1:
            run.sync_from_rank_0()
        if isinstance(self.optimizer, Optimizer) and len(run.history) < run.epochs:  # the first step refuses another
            self._announce(display)

    def _announce(self, display: ProgressDisplay) -> None:
        """Says what the optimizer chose, and which weights the validation scores are of."""
        groups = self.module.update_rules(self.optimizer)
        if list(groups) != [type(self.optimizer).__name__]:
            for rule, names in groups.items():
                display.message(f"{rule} updates {abbreviate(names, 6)}")
        if self.optimizer.ema_decay is not None and self.val is not None:
            display.message("validation uses the average of the weights")

    def _train_epoch(self, run: Run, display: ProgressDisplay, signals: DeferredSignals) -> bool:
        """Trains on the rest of the epoch. Returns False if it was stopped before the end of the data."""
        module = self.module
        if not run.batch:
            run.scorer = module.steps.scorer(self.metrics)
        _call_hooks(run, "on_epoch_start")
        before, after = _hooks(run, "on_batch_start"), _hooks(run, "on_batch_end")
        inputs, epoch = module.binding.inputs, run.epoch - 1
        cached = run.features.batches(self.train, "training", epoch, run.batch, lambda: bool(signals.pending))
        if run.features.was_interrupted:
            return False
        batches = cached or rank_batches(
            inputs, run.world, self.train, self.make_binding, "the training data", epoch, run.batch
        )
        bar = display.bar(f"epoch {run.epoch}/{run.epochs}", self.train, run.batch, run.scorer.running_scores)
        widths = self.train.widths if isinstance(self.train, Dataset) else None
        longest = None if widths is None else int(widths.max(initial=0))
        check: contextlib.AbstractContextManager[None] = checking_memory(module.steps, self.optimizer, longest)
        with bar as advance, contextlib.closing(batches):
            for arrays in run.group.read_ahead(module, batches, self.accumulate):
                run.inputs, run.updates = arrays, run.group.done + 1 >= run.group.size
                for hook in before:
                    hook(run)
                with check:
                    train_on(module, fed(run.inputs), self.optimizer, run.scorer, run.group)
                run.batch, check = run.batch + 1, contextlib.nullcontext()
                for hook in after:
                    hook(run)
                advance()
                if _must_stop(run, signals):
                    return False
        return True

    def _end_epoch(self, run: Run) -> None:
        run.features.backbone_changed(within_epoch=True)
        scores = run.combined(run.scorer).scores()
        run.scores = {"epoch": run.epoch} | {f"train_{name}": value for name, value in scores.items()}
        if self.val is not None:
            run.scores |= {f"val_{name}": value for name, value in self._validate(run).items()}
        self.module.scores = {name: value for name, value in run.scores.items() if name != "epoch"}
        if self.val is not None:
            _call_hooks(run, "on_validation_end")
        run.history.append(run.scores)
        run.batch = 0
        _call_hooks(run, "on_epoch_end")
        if run.folder:
            append_line(run.folder / METRICS, run.scores)

    def _validate(self, run: Run) -> dict[str, float]:
        module = for_inference(self.module)
        scorer, cause = module.steps.scorer(self.metrics), ""
        batches = inference_batches(self.val, module.steps.score_splitter, self.make_binding)
        cached, inputs = run.features.batches(batches, "validation"), module.binding.inputs
        for arrays in map(
            fed, cached or rank_batches(inputs, run.world, batches, self.make_binding, "the validation data")
        ):
            if arrays:
                scorer.add(arrays, outputs := module.step_runner.score(arrays, with_outputs=bool(scorer.metrics)))
                if not cause and not math.isfinite(outputs[module.objective]):
                    cause = module.steps.cause(arrays, train=False)
        scores = run.combined(scorer).scores()
        if not math.isfinite(scores["loss"]):
            cause = run.world.first_message(cause)
            raise diverged(f"the validation loss is {scores['loss']} after step {run.step}.", cause)
        return scores


def train_on(
    module: ModuleState,
    arrays: Mapping[str, Array],
    optimizer: Optimizer,
    scorer: Scorer,
    group: BatchGroup | None = None,
) -> None:
    """Runs one training step on a prepared batch, and adds its results to the scorer's totals."""
    require(optimizer is not None, "expected an optimizer, such as fei.optim.Adam(1e-3), not None.")
    # Metrics run after the update, so a metric's first batch is rolled back if the metric rejects the outputs.
    validated = module.steps.validated_metrics
    with contextlib.nullcontext() if validated.issuperset(scorer.metrics) else checkpointing.rollback_on_error(module):
        if group and group.size:
            outputs = group.train(module, arrays, optimizer, with_outputs=bool(scorer.metrics))
        else:
            outputs = module.step_runner.train(arrays, optimizer, accumulate=False, with_outputs=bool(scorer.metrics))
        if outputs:  # a rank's shard may be empty
            scorer.add(arrays, outputs)
    validated.update(scorer.metrics)


def _must_stop(run: Run, signals: DeferredSignals) -> bool:
    """Whether a callback or a signal has asked to stop on any rank. All ranks then stop at the same step."""
    if run.world.size > 1:
        stopped, pending = run.world.all_reduce_max(run.stopped, signals.pending)
        run.stopped, signals.pending = bool(stopped), signals.pending or pending
        return bool(stopped or pending)
    return bool(run.stopped or signals.pending)


def _save(run: Run) -> None:
    next(callback for callback in run.callbacks if isinstance(callback, Checkpoint)).save(run)


@contextlib.contextmanager
def _checkpoint_on_user_error(run: Run) -> Iterator[None]:
    """Saves the epoch's training if bad validation data or a callback's settings raise an error."""
    completed, batch, states = len(run.history), run.batch, copy.deepcopy(run.callback_states)
    arrays = {key: dict(named) for key, named in run.callback_arrays.items()}
    try:
        yield
    except (BadArgument, BadInput, DataError, ShapeError):
        if run.folder and run.world.size == 1:
            del run.history[completed:]
            run.batch, run.callback_states, run.callback_arrays = batch, states, arrays
            _save(run)
        raise


def _hooks(run: Run, name: str) -> list[Callable[[Run], None]]:
    return [getattr(callback, name) for callback in run.callbacks]


def _call_hooks(run: Run, name: str) -> None:
    for hook in _hooks(run, name):
        hook(run)


def _as_callbacks(given: CallbacksLike) -> list[Callback]:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    callbacks = [CALLBACKS.build(callback, {}) if isinstance(callback, str) else callback for callback in listed]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            message = f"expected a callback, such as fei.callbacks.EarlyStopping(), not {callback!r:.80}."
            raise BadArgument(message, location=user_line())
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in _HOOKS and callable(getattr(callback, name)):
                message = f"{type(callback).__name__}.{name} would never be called. The hooks are {', '.join(_HOOKS)}."
                raise BadArgument(message, location=user_line())
    count = sum(isinstance(callback, Checkpoint) for callback in callbacks)
    require(count <= 1, "give one Checkpoint callback. It can keep the last, the best and the latest few at once.")
    return callbacks
