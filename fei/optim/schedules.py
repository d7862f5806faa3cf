"""Learning rate schedules. Each is a pure function of the update count, so resuming needs no state."""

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
    """Base class of learning rate schedules.

    A subclass defines `__call__(updates)`, which returns the learning rate. `updates` is the number of updates done
    so far, so the first update uses the rate at 0.

    Example:
        >>> class InverseTime(fei.optim.Schedule):
        ...     def __call__(self, updates):
        ...         return 1 / (1 + updates)
        >>> fei.optim.SGD(InverseTime()).rate(3)
        0.25
    """

    def __call__(self, updates: int) -> float:
        raise NotImplementedError

    def _set(self, **checked: object) -> None:
        """Stores validated arguments on the frozen dataclass."""
        vars(self).update(checked)


def _cosine_anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


@SCHEDULES.register("constant")
@dataclass(frozen=True)
class Constant(Schedule):
    """A constant learning rate.

    Args:
        lr: The learning rate.

    Example:
        >>> schedule = fei.optim.Constant(0.1)
        >>> [round(schedule(updates), 3) for updates in range(2)]
        [0.1, 0.1]
    """

    lr: float

    def __post_init__(self) -> None:
        self._set(lr=check_number(self.lr, "lr", 0))

    def __call__(self, updates: int) -> float:
        return self.lr


@SCHEDULES.register("factor")
@dataclass(frozen=True)
class Factor(Schedule):
    """Step decay: `max(lr * factor ** (updates // step), floor)`.

    Args:
        lr: The initial learning rate.
        step: The number of updates between two decays.
        factor: The multiplier at each decay, from 0 to 1.
        floor: The minimum learning rate.

    Example:
        >>> schedule = fei.optim.Factor(1, step=2, factor=0.5)
        >>> [round(schedule(updates), 3) for updates in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    lr: float
    step: int
    factor: float = 0.1
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._set(lr=check_number(self.lr, "lr", 0), step=check_int(self.step, "step", 1))
        self._set(factor=check_number(self.factor, "factor", 0, 1), floor=check_number(self.floor, "floor", 0, self.lr))

    def __call__(self, updates: int) -> float:
        return max(self.lr * self.factor ** (updates // self.step), self.floor)


@SCHEDULES.register("multi_factor")
@dataclass(frozen=True)
class MultiFactor(Schedule):
    """Step decay at given milestones.

    Args:
        lr: The initial learning rate.
        steps: The update counts at which the rate decays, in increasing order.
        factor: The multiplier at each milestone.

    Example:
        >>> schedule = fei.optim.MultiFactor(1, steps=[1, 3])
        >>> [round(schedule(updates), 3) for updates in range(4)]
        [1.0, 0.1, 0.1, 0.01]
    """

    lr: float
    steps: tuple[int, ...]
    factor: float = 0.1

    def __post_init__(self) -> None:
        require(isinstance(self.steps, tuple | list | range), "steps must be a list, such as [1000, 2000].")
        self._set(steps=tuple(check_int(step, "each step", 0) for step in self.steps))
        require(all(a < b for a, b in itertools.pairwise(self.steps)), f"steps must rise, not {list(self.steps)}.")
        self._set(lr=check_number(self.lr, "lr", 0), factor=check_number(self.factor, "factor", 0))

    def __call__(self, updates: int) -> float:
        return self.lr * self.factor ** bisect.bisect_right(self.steps, updates)


@SCHEDULES.register("polynomial")
@dataclass(frozen=True)
class Polynomial(Schedule):
    """Polynomial decay: `floor + (lr - floor) * (1 - updates / steps) ** power`.

    Args:
        lr: The initial learning rate.
        steps: The number of updates until the rate reaches `floor`, where it stays.
        power: The exponent. At 1, the decay is linear.
        floor: The final learning rate.

    Example:
        >>> schedule = fei.optim.Polynomial(1, steps=4)
        >>> [round(schedule(updates), 3) for updates in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    lr: float
    steps: int
    power: float = 1.0
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._set(lr=check_number(self.lr, "lr", 0), steps=check_int(self.steps, "steps", 1))
        self._set(power=check_number(self.power, "power", 0), floor=check_number(self.floor, "floor", 0, self.lr))

    def __call__(self, updates: int) -> float:
        return self.floor + (self.lr - self.floor) * math.pow(max(1 - updates / self.steps, 0), self.power)


@SCHEDULES.register("cosine")
@dataclass(frozen=True)
class Cosine(Schedule):
    """Cosine annealing: `floor + (lr - floor) * (1 + cos(pi * updates / steps)) / 2`.

    Args:
        lr: The initial learning rate.
        steps: The number of updates until the rate reaches `floor`, where it stays.
        floor: The final learning rate.

    Example:
        >>> schedule = fei.optim.Cosine(1, steps=3)
        >>> [round(schedule(updates), 3) for updates in range(5)]
        [1.0, 0.75, 0.25, 0.0, 0.0]
    """

    lr: float
    steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        self._set(lr=check_number(self.lr, "lr", 0), steps=check_int(self.steps, "steps", 1))
        self._set(floor=check_number(self.floor, "floor", 0, self.lr))

    def __call__(self, updates: int) -> float:
        return _cosine_anneal(self.lr, self.floor, updates / self.steps)


@SCHEDULES.register("one_cycle")
@dataclass(frozen=True)
class OneCycle(Schedule):
    """The one-cycle policy: cosine annealing up to `lr`, then down. Momentum does not cycle.

    Args:
        lr: The peak learning rate.
        steps: The total number of updates. The last of them uses the final rate.
        pct_start: The fraction of `steps` in which the rate rises.
        div_factor: The initial rate is `lr / div_factor`.
        final_div_factor: The final rate is the initial rate divided by this.

    Example:
        >>> schedule = fei.optim.OneCycle(1, steps=6, pct_start=0.5)
        >>> [round(schedule(updates), 3) for updates in range(6)]
        [0.04, 0.52, 1.0, 0.75, 0.25, 0.0]
    """

    lr: float
    steps: int
    _: KW_ONLY
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        self._set(lr=check_number(self.lr, "lr", 0), steps=check_int(self.steps, "steps", 1))
        self._set(pct_start=check_number(self.pct_start, "pct_start", 0, 1))
        self._set(div_factor=check_number(self.div_factor, "div_factor", 1))
        self._set(final_div_factor=check_number(self.final_div_factor, "final_div_factor", 0))
        require(self.final_div_factor > 0, "final_div_factor must be above 0.")

    def __call__(self, updates: int) -> float:
        start, peak, last = self.lr / self.div_factor, self.pct_start * self.steps - 1, self.steps - 1
        if updates < peak:
            return _cosine_anneal(start, self.lr, updates / peak)
        progress = (updates - peak) / (last - peak) if last > peak else updates - peak
        return _cosine_anneal(self.lr, start / self.final_div_factor, progress)


@SCHEDULES.register("warmup")
@dataclass(frozen=True)
class Warmup(Schedule):
    """Linear warmup, followed by a constant rate or another schedule.

    Args:
        lr: The rate after the warmup: a number, or a schedule, which then starts at its update 0.
        steps: The number of warmup updates.
        start: The initial learning rate.

    Example:
        >>> schedule = fei.optim.Warmup(fei.optim.Cosine(1, steps=2), steps=2)
        >>> [round(schedule(updates), 3) for updates in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

    lr: Rate
    steps: int
    start: float = 0.0

    def __post_init__(self) -> None:
        self._set(lr=self.lr if callable(self.lr) else check_number(self.lr, "lr", 0))
        self._set(steps=check_int(self.steps, "steps", 0), start=check_number(self.start, "start", 0))

    def __call__(self, updates: int) -> float:
        rate = self.lr(max(updates - self.steps, 0)) if callable(self.lr) else self.lr
        return rate if updates >= self.steps else self.start + (rate - self.start) * updates / self.steps
