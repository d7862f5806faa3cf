"""Measures samples per second."""

import time
from dataclasses import dataclass

from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.run.context import Run


@CALLBACKS.register("throughput")
@dataclass
class Throughput(Callback):
    """Adds "rows_per_second" to each epoch's scores. It counts loading and training, but not validation."""

    def on_epoch_start(self, run: Run) -> None:
        self._last = time.perf_counter()

    def on_batch_end(self, run: Run) -> None:
        memory, now = run.memory(self), time.perf_counter()
        memory["rows"] = memory.get("rows", 0) + run.rows
        memory["seconds"], self._last = memory.get("seconds", 0) + now - self._last, now

    def on_epoch_end(self, run: Run) -> None:
        memory = run.memory(self)
        run.scores["rows_per_second"] = memory.pop("rows", 0) / memory.pop("seconds", 1)
