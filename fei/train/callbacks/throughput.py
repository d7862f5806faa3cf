"""Measures samples per second."""

import time
from dataclasses import dataclass

from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.run.context import Run


@CALLBACKS.register("throughput")
@dataclass
class Throughput(Callback):
    """Adds "rows_per_second" to each epoch's entry in the history. It times loading and training, not validation.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> timer, sgd = fei.callbacks.Throughput(), fei.optim.SGD(0.25)
        >>> module.fit_dataset([{"x": [1.0]}], optimizer=sgd, epochs=1, callbacks=timer, progress=False)
        [{'epoch': 1, 'train_loss': 1.0, 'rows_per_second': ...}]
    """

    def on_epoch_start(self, run: Run) -> None:
        self._last = time.perf_counter()

    def on_batch_end(self, run: Run) -> None:
        memory, now = run.memory(self), time.perf_counter()
        memory["rows"] = memory.get("rows", 0) + run.rows
        memory["seconds"], self._last = memory.get("seconds", 0) + now - self._last, now

    def on_epoch_end(self, run: Run) -> None:
        memory = run.memory(self)
        run.scores["rows_per_second"] = memory.pop("rows", 0) / memory.pop("seconds", 1)
