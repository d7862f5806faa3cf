"""Saves the latest and the best checkpoints of a run."""

import bisect
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fei.backend.buffers import PackedBuffer
from fei.errors import Diverged
from fei.filesystem import duplicate, remove
from fei.formats.checkpoint import LATEST
from fei.graph.core import require
from fei.graph.validation import check_int
from fei.runtime.parameter import Kind
from fei.train.callbacks.base import CALLBACKS, MonitoredCallback
from fei.train.run.context import Run
from fei.train.run.history import RECENT_EPOCHS
from fei.train.run.run_dir import BEST, numbered, numbered_name
from fei.train.step.divergence import RATE_HINT


@CALLBACKS.register("checkpoint")
@dataclass(kw_only=True)
class Checkpoint(MonitoredCallback):
    """Writes last.fei to the run's folder after each epoch. Passing `run_dir` adds one with the defaults.

    Args:
        monitor: The metric that selects best.fei. By default "val_loss", or "train_loss" without validation data.
        mode: Whether "min" or "max" is best. By default it is inferred from the name.
        min_delta: The margin by which a value must beat the best to count as an improvement.
        best: Whether to keep the best epoch as best.fei.
        keep: The number of recent checkpoints to keep as step-N.fei.
        every: An interval in steps at which to save within epochs too.

    Example:
        >>> from pathlib import Path
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> options = {"callbacks": fei.callbacks.Checkpoint(keep=1), "run_dir": "run", "progress": False}
        >>> _ = module.fit_dataset([{"x": [1.0]}], optimizer=fei.optim.SGD(0.25), epochs=2, **options)
        >>> sorted(path.name for path in Path("run").glob("*.fei"))
        ['best.fei', 'last.fei', 'step-000000002.fei']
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
        run.memory(self).setdefault("not_finite", _non_finite_params(run))
        self._kept = numbered(run.folder) if run.folder else []

    def on_batch_end(self, run: Run) -> None:
        if self.every and run.updates and run.step % self.every == 0:
            self.save(run)

    def on_epoch_end(self, run: Run) -> None:
        self.save(run, is_best=self.best and self.epochs_since_best(run) == 0)

    def save(self, run: Run, is_best: bool = False) -> None:
        """Writes the checkpoints that are due. Raises `Diverged` instead if a parameter has become non-finite."""
        if non_finite := [name for name in _non_finite_params(run) if name not in run.memory(self)["not_finite"]]:
            message = f"{non_finite[0]} holds NaN or infinity after step {run.step}, so no checkpoint was written."
            raise Diverged(f"{message} {RATE_HINT}")
        folder = run.folder or Path()
        # last.fei comes last: if the process dies before it, the resumed run writes the others again.
        first, *others = [*[BEST] * is_best, *[numbered_name(run.step)] * bool(self.keep), LATEST]
        run._save(folder / first, earlier=max(0, len(run.history) - RECENT_EPOCHS))
        if run.rank:
            return
        for name in others:
            duplicate(folder / first, folder / name)
        if self.keep:
            newest = folder / numbered_name(run.step)
            start, end = bisect.bisect_left(self._kept, newest), bisect.bisect_right(self._kept, newest)
            self._kept[start:end] = [newest]
            while len(self._kept) > self.keep:
                remove(self._kept.pop(0))


def _non_finite_params(run: Run) -> list[str]:
    parameters = {name: x for name, x in run.module.binding.parameters.items() if x.kind is not Kind.FIXED}
    buffers = {name: x.buffer for name, x in parameters.items() if not isinstance(x.buffer, PackedBuffer)}  # frozen
    return [name for name, buffer in buffers.items() if not np.isfinite(buffer.view()).all()]
