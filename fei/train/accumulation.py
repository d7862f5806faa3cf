"""Gradient accumulation: one update for a group of batches, equal to that of one batch of all their rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from fei.optim import Optimizer
from fei.train.batch_analysis import Arrays
from fei.train.feature_cache import CachedBatch, fed
from fei.train.state import ModuleState
from fei.train.step.compiled_steps import StepOutputs


@dataclass
class BatchGroup:
    """The batches of the next update: their number, how many are done, and the counts and sums of the loss's terms.

    The batches are shards of one larger batch, as those of replicas are, so each term's count over the whole group is
    found before any gradient. A checkpoint holds these fields and the gradients so far. `size` is 0 between groups.
    """

    size: int = 0
    done: int = 0
    totals: list[float] = field(default_factory=list)

    def read_ahead(self, module: ModuleState, batches: Iterator[Arrays], accumulate: int) -> Iterator[Arrays]:
        """Yields the rest of an epoch, and starts each group before its first batch. The last group may be short."""
        while self.size or accumulate > 1:
            ahead = [_kept(arrays) for arrays in itertools.islice(batches, self.size - self.done or accumulate)]
            if not ahead:
                return self.discard(module)
            if not self.done:
                self.totals = module.data_parallel.group_totals([fed(arrays) for arrays in ahead])
            self.size = self.done + len(ahead)
            yield from ahead
        yield from batches

    def train(self, module: ModuleState, arrays: Arrays, optimizer: Optimizer, with_outputs: bool) -> StepOutputs:
        """Adds a batch's share to the gradients, and updates after the last batch."""
        is_last = self.done + 1 == self.size
        rule = optimizer if is_last else None
        outputs = module.data_parallel.train(arrays, rule, self.done > 0, with_outputs, self.totals)
        self.size, self.done = (0, 0) if is_last else (self.size, self.done + 1)
        return outputs

    def discard(self, module: ModuleState) -> None:
        """Drops the gradients of an unfinished group, so that nothing accumulates onto them."""
        if self.done:
            module.steps.gradient_state = "missing"
        self.size = self.done = 0


def _kept(arrays: Arrays) -> Arrays:
    """A batch that outlives the reading of the next, for which a data loader may reuse its arrays."""
    return arrays if isinstance(arrays, CachedBatch) else {name: array.copy() for name, array in arrays.items()}
