"""`train.refit`: after a run has found its best epoch, trains a new model for that long on all the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fei.data import Dataset
from fei.optim import Optimizer
from fei.train import checkpointing
from fei.train.module import Module
from fei.train.run.history import History


@dataclass(frozen=True)
class Refit:
    """The training and validation rows together, and a function that binds the untrained model."""

    data: Dataset
    new_module: Callable[[], Module]

    def run(
        self, history: History, optimizer: Optimizer, accumulate: int, folder: Path | None, progress: bool
    ) -> Module:
        """Train for as many epochs as gave the lowest validation loss in `history`, and save final.fei in `folder`."""
        epochs = 1 + min(range(len(history)), key=lambda index: history[index]["val_loss"])
        module = self.new_module()
        module.fit_dataset(self.data, optimizer=optimizer, epochs=epochs, accumulate=accumulate, progress=progress)
        if folder:
            checkpointing.write_final(module, folder, epochs, refit=True)
        return module
