"""SGD, RMSprop, Adagrad and Adadelta, with PyTorch's argument names, defaults and formulas."""

from collections.abc import Mapping
from dataclasses import dataclass

from fei.graph.core import Symbol, require
from fei.graph.validation import check_number
from fei.ops.base.elementwise import cast
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update


@OPTIMIZERS.register("sgd")
@dataclass(kw_only=True)
class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum. `dampening` holds back a share of each later gradient."""

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.momentum = check_number(self.momentum, "momentum", 0)
        self.dampening = check_number(self.dampening, "dampening", 0, 1)
        require(self.momentum or not self.nesterov, "nesterov needs a momentum above 0.")
        require(not (self.dampening and self.nesterov), "nesterov needs a dampening of 0.")

    def slots(self) -> Mapping[str, float]:
        return {"velocity": 0} if self.momentum else {}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        gradient = update.decayed_gradient
        if not self.momentum:
            return update.weight - update.lr * gradient, {}
        added = gradient * (1 - cast(update.count > 1, gradient.dtype) * self.dampening) if self.dampening else gradient
        velocity = update.slots["velocity"] * self.momentum + added
        direction = gradient + velocity * self.momentum if self.nesterov else velocity
        return update.weight - update.lr * direction, {"velocity": velocity}
