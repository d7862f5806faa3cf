"""RMSprop, with PyTorch's argument names, defaults and formula."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from fei.graph.core import Symbol
from fei.graph.validation import check_number
from fei.ops.math.arithmetic import maximum
from fei.ops.math.exponential import sqrt
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update
from fei.optim.schedules import Rate


@OPTIMIZERS.register("rmsprop")
@dataclass
class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square, or with `centered` of its running variance."""

    lr: Rate = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha, self.eps = check_number(self.alpha, "alpha", 0, 1), check_number(self.eps, "eps", 0)
        self.momentum = check_number(self.momentum, "momentum", 0)

    def slots(self) -> Mapping[str, float]:
        return {"square": 0} | ({"mean": 0} if self.centered else {}) | ({"velocity": 0} if self.momentum else {})

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        gradient, slots = update.decayed_gradient, dict(update.slots)
        spread = slots["square"] = slots["square"] * self.alpha + gradient * gradient * (1 - self.alpha)
        if self.centered:
            mean = slots["mean"] = slots["mean"] * self.alpha + gradient * (1 - self.alpha)
            spread = maximum(spread - mean * mean, 0)  # Rounding takes it below 0 when the gradient is steady.
        direction = gradient / (sqrt(spread) + self.eps)
        if self.momentum:
            direction = slots["velocity"] = slots["velocity"] * self.momentum + direction
        return update.weight - update.lr * direction, slots
