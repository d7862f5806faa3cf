"""Adagrad and Adadelta, with PyTorch's argument names, defaults and formulas."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from fei.graph.core import Symbol
from fei.graph.validation import check_number
from fei.ops.math.exponential import sqrt
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update
from fei.optim.schedules import Rate


@OPTIMIZERS.register("adagrad")
@dataclass
class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    lr: Rate = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lr_decay, self.eps = check_number(self.lr_decay, "lr_decay", 0), check_number(self.eps, "eps", 0)
        self.initial_accumulator_value = check_number(self.initial_accumulator_value, "initial_accumulator_value", 0)

    def slots(self) -> Mapping[str, float]:
        return {"square": self.initial_accumulator_value}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        gradient = update.decayed_gradient
        square = update.slots["square"] + gradient * gradient
        rate = update.lr / (1 + (update.count - 1) * self.lr_decay) if self.lr_decay else update.lr
        return update.weight - rate * gradient / (sqrt(square) + self.eps), {"square": square}


@OPTIMIZERS.register("adadelta")
@dataclass
class Adadelta(Optimizer):
    """Scales the gradient by the size of recent steps over the size of recent gradients."""

    lr: Rate = 1.0
    _: KW_ONLY
    rho: float = 0.9
    eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rho, self.eps = check_number(self.rho, "rho", 0, 1), check_number(self.eps, "eps", 0)

    def slots(self) -> Mapping[str, float]:
        return {"square": 0, "step_square": 0}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        gradient, steps = update.decayed_gradient, update.slots["step_square"]
        square = update.slots["square"] * self.rho + gradient * gradient * (1 - self.rho)
        delta = sqrt((steps + self.eps) / (square + self.eps)) * gradient
        steps = steps * self.rho + delta * delta * (1 - self.rho)
        return update.weight - update.lr * delta, {"square": square, "step_square": steps}
