"""Learning rates that change. Each is a pure function of the updates done so far, so resuming needs no state."""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from fei.graph.core import require
from fei.graph.validation import check_int, check_number
from fei.registry import Registry

SCHEDULES: Registry["Schedule"] = Registry("schedule")

Rate: TypeAlias = float | Callable[[int], float]


@dataclass(frozen=True)
class Schedule:
    """Call it with the number of updates done so far, which is 0 for the first update."""

    def __call__(self, updates: int) -> float:
        raise NotImplementedError

    def _keep(self, **checked: object) -> None:
        """Store settings as plain Python values, although the dataclass is frozen."""
        vars(self).update(checked)


def _along_cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(share, 1))) / 2


@SCHEDULES.register("constant")
@dataclass(frozen=True)
class Constant(Schedule):
    """Always `lr`."""

    lr: float

    def __post_init__(self) -> None:
        self._keep(lr=check_number(self.lr, "lr", 0))

    def __call__(self, updates: int) -> float:
        return self.lr


@SCHEDULES.register("factor")
@dataclass(frozen=True)
class Factor(Schedule):
    """Multiplies `lr` by `factor` after every `step` updates, but never goes below `floor`."""

    lr: float
    step: int
    factor: float = 0.1
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._keep(lr=check_number(self.lr, "lr", 0), step=check_int(self.step, "step", 1))
        self._keep(
            factor=check_number(self.factor, "factor", 0, 1), floor=check_number(self.floor, "floor", 0, self.lr)
        )

    def __call__(self, updates: int) -> float:
        return max(self.lr * self.factor ** (updates // self.step), self.floor)


@SCHEDULES.register("multi_factor")
@dataclass(frozen=True)
class MultiFactor(Schedule):
    """Multiplies `lr` by `factor` each time the number of updates done reaches one of `steps`."""

    lr: float
    steps: tuple[int, ...]
    factor: float = 0.1

    def __post_init__(self) -> None:
        require(isinstance(self.steps, tuple | list | range), "steps must be a list, such as [1000, 2000].")
        self._keep(steps=tuple(check_int(each, "each step", 0) for each in self.steps))
        require(all(a < b for a, b in itertools.pairwise(self.steps)), f"steps must rise, not {list(self.steps)}.")
        self._keep(lr=check_number(self.lr, "lr", 0), factor=check_number(self.factor, "factor", 0))

    def __call__(self, updates: int) -> float:
        return self.lr * self.factor ** bisect.bisect_right(self.steps, updates)


@SCHEDULES.register("polynomial")
@dataclass(frozen=True)
class Polynomial(Schedule):
    """Falls from `lr` to `floor` over `steps` updates, as the share left to the `power`, and then stays there."""

    lr: float
    steps: int
    power: float = 1.0
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._keep(lr=check_number(self.lr, "lr", 0), steps=check_int(self.steps, "steps", 1))
        self._keep(power=check_number(self.power, "power", 0), floor=check_number(self.floor, "floor", 0, self.lr))

    def __call__(self, updates: int) -> float:
        return self.floor + (self.lr - self.floor) * math.pow(max(1 - updates / self.steps, 0), self.power)


@SCHEDULES.register("cosine")
@dataclass(frozen=True)
class Cosine(Schedule):
    """Falls from `lr` to `floor` over `steps` updates along half a cosine, and then stays there."""

    lr: float
    steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._keep(lr=check_number(self.lr, "lr", 0), steps=check_int(self.steps, "steps", 1))
        self._keep(floor=check_number(self.floor, "floor", 0, self.lr))

    def __call__(self, updates: int) -> float:
        return _along_cosine(self.lr, self.floor, updates / self.steps)


@SCHEDULES.register("one_cycle")
@dataclass(frozen=True)
class OneCycle(Schedule):
    """Rises from `lr / div_factor` to `lr` in the first `pct_start` of `steps` updates, along half a cosine.

    It then falls to the starting rate over `final_div_factor`, which the last of the `steps` updates uses.
    """

    lr: float
    steps: int
    _: KW_ONLY
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        self._keep(
            lr=check_number(self.lr, "lr", 0),
            steps=check_int(self.steps, "steps", 1),
            pct_start=check_number(self.pct_start, "pct_start", 0, 1),
            div_factor=check_number(self.div_factor, "div_factor", 1),
            final_div_factor=check_number(self.final_div_factor, "final_div_factor", 0),
        )
        require(self.final_div_factor > 0, "final_div_factor must be above 0.")

    def __call__(self, updates: int) -> float:
        start, peak, last = self.lr / self.div_factor, self.pct_start * self.steps - 1, self.steps - 1
        if updates < peak:
            return _along_cosine(start, self.lr, updates / peak)
        share = (updates - peak) / (last - peak) if last > peak else updates - peak
        return _along_cosine(self.lr, start / self.final_div_factor, share)


@SCHEDULES.register("warmup")
@dataclass(frozen=True)
class Warmup(Schedule):
    """Rises in a line from `start` for `steps` updates. Then `lr`, a number or a schedule, begins at its update 0."""

    lr: Rate
    steps: int
    start: float = 0.0

    def __post_init__(self) -> None:
        self._keep(lr=self.lr if callable(self.lr) else check_number(self.lr, "lr", 0))
        self._keep(steps=check_int(self.steps, "steps", 0), start=check_number(self.start, "start", 0))

    def __call__(self, updates: int) -> float:
        rate = self.lr(max(updates - self.steps, 0)) if callable(self.lr) else self.lr
        return rate if updates >= self.steps else self.start + (rate - self.start) * updates / self.steps
