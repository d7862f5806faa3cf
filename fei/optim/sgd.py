"""Stochastic gradient descent, with PyTorch's argument names, defaults and formula."""

from collections.abc import Mapping
from dataclasses import dataclass

from fei.graph.core import Symbol, require
from fei.graph.validation import check_number
from fei.ops.base.elementwise import cast
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update


@OPTIMIZERS.register("sgd")
@dataclass(kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with optional classical or Nesterov momentum.

    The update rule, in the notation of `Optimizer`::

        g = g + weight_decay * w
        v = momentum * v + (1 - dampening) * g    # v = g at t = 1, and without momentum
        w = w - lr * (g + momentum * v if nesterov else v)

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        momentum: The decay rate of the velocity v. At 0, the optimizer has no state.
        dampening: The fraction of each gradient after the first that is left out of v.
        nesterov: Whether to use Nesterov momentum. It needs a momentum above 0 and no dampening.

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.SGD(0.1, momentum=0.9))
        >>> print(module.get_params()["w"].round(3))
        0.52
    """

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
