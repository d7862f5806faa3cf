"""Adam and its relatives, with PyTorch's argument names, defaults and formulas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fei.graph.core import Symbol, require
from fei.graph.validation import check_number
from fei.ops.math.arithmetic import maximum
from fei.ops.math.exponential import expm1, sqrt
from fei.ops.math.logic import where
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update
from fei.optim.schedules import Rate


def _warmed_up(beta: float, count: Symbol) -> Symbol | float:
    """1 - beta ** count. Subtracting from 1 in float32 would lose four digits for a beta of 0.999."""
    return -expm1(count * math.log(beta)) if beta else 1.0


@dataclass(kw_only=True)
class _Moments(Optimizer):
    """Keeps a running mean of the gradient and a running measure of its size, which fade by `betas`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.betas, tuple | list) and len(self.betas) == 2, "betas must be two numbers.")
        self.betas = (check_number(self.betas[0], "each beta", 0, 1), check_number(self.betas[1], "each beta", 0, 1))
        require(max(self.betas) < 1, "betas must be below 1.")
        self.eps = check_number(self.eps, "eps", 0)

    def slots(self) -> Mapping[str, float]:
        return {"mean": 0, "square": 0}

    def _adapted(self, update: Update, gradient: Symbol, rate: Symbol | float) -> tuple[Symbol, dict[str, Symbol]]:
        """Adam's step at some rate, and the next slots. Both corrections are scalars, so an element divides once."""
        (first, second), slots = self.betas, dict(update.slots)
        mean = slots["mean"] = slots["mean"] * first + gradient * (1 - first)
        square = slots["square"] = slots["square"] * second + gradient * gradient * (1 - second)
        if "largest" in slots:
            square = slots["largest"] = maximum(slots["largest"], square)
        root = sqrt(square) * (1 / sqrt(_warmed_up(second, update.count)) if second else 1.0) + self.eps
        return mean * (rate / _warmed_up(first, update.count)) / root, slots


@OPTIMIZERS.register("adam")
@dataclass(kw_only=True)
class Adam(_Moments):
    """Steps by the running mean of the gradient over the root of its running mean square.

    `amsgrad` divides by the largest such root so far.
    """

    amsgrad: bool = False

    def slots(self) -> Mapping[str, float]:
        return {**super().slots(), "largest": 0} if self.amsgrad else super().slots()

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        change, slots = self._adapted(update, update.decayed_gradient, update.lr)
        return update.weight - change, slots


@OPTIMIZERS.register("adamw")
@dataclass(kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weight directly, and so stays out of the running means."""

    weight_decay: float = 1e-2

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        change, slots = self._adapted(update, update.gradient, update.lr)
        if update.weight_decay:  # Multiplying by 1 - lr * decay would round a small decay away in float32.
            change = change + update.weight * (update.lr * update.weight_decay)
        return update.weight - change, slots


@OPTIMIZERS.register("adamax")
@dataclass
class Adamax(_Moments):
    """Adam that divides by a fading maximum of the gradient's size."""

    lr: Rate = 2e-3

    def slots(self) -> Mapping[str, float]:
        return {"mean": 0, "peak": 0}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        (first, second), gradient = self.betas, update.decayed_gradient
        mean = update.slots["mean"] * first + gradient * (1 - first)
        peak = maximum(update.slots["peak"] * second, abs(gradient) + self.eps)
        rate = update.lr / _warmed_up(first, update.count)
        return update.weight - rate * mean / peak, {"mean": mean, "peak": peak}


@OPTIMIZERS.register("lamb")
@dataclass(kw_only=True)
class LAMB(_Moments):
    """AdamW's direction, scaled for each parameter to the length of that parameter, unless either length is 0."""

    eps: float = 1e-6

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        weight = update.weight
        direction, slots = self._adapted(update, update.gradient, 1.0)
        if update.weight_decay:
            direction = direction + weight * update.weight_decay
        size, reach = sqrt((weight * weight).sum()), sqrt((direction * direction).sum())
        trust = where((size > 0) & (reach > 0), size / reach, 1)
        return weight - direction * (update.lr * trust), slots
