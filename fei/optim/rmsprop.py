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
    """RMSprop: divides the gradient by the root of a moving average of its square.

    The update rule, in the notation of `Optimizer`::

        g = g + weight_decay * w
        s = alpha * s + (1 - alpha) * g**2
        m = alpha * m + (1 - alpha) * g    # m stays 0 unless centered
        v = momentum * v + g / (sqrt(s - m**2) + eps)
        w = w - lr * v

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        alpha: The decay rate of the moving averages.
        eps: Added to the denominator.
        momentum: The decay rate of the velocity v.
        centered: Whether to normalize by the gradient's variance instead of its mean square.

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.RMSprop(0.01))
        >>> print(module.get_params()["w"].round(3))
        0.855
    """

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
        variance = slots["square"] = slots["square"] * self.alpha + gradient * gradient * (1 - self.alpha)
        if self.centered:
            mean = slots["mean"] = slots["mean"] * self.alpha + gradient * (1 - self.alpha)
            variance = maximum(variance - mean * mean, 0)  # A constant gradient can round this below 0.
        direction = gradient / (sqrt(variance) + self.eps)
        if self.momentum:
            direction = slots["velocity"] = slots["velocity"] * self.momentum + direction
        return update.weight - update.lr * direction, slots
