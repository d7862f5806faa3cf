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
    """Adagrad: divides the gradient by the root of the sum of its squares so far.

    The update rule, in the notation of `Optimizer`::

        g = g + weight_decay * w
        s = s + g**2
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        lr_decay: The rate of the inverse-time decay of `lr`.
        initial_accumulator_value: The initial value of s.
        eps: Added to the denominator.

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.Adagrad(0.1))
        >>> print(module.get_params()["w"].round(3))
        0.855
    """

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
    """Adadelta: scales the gradient by the RMS of recent updates over the RMS of recent gradients.

    The update rule, in the notation of `Optimizer`::

        g = g + weight_decay * w
        s = rho * s + (1 - rho) * g**2
        d = sqrt((u + eps) / (s + eps)) * g
        u = rho * u + (1 - rho) * d**2
        w = w - lr * d

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        rho: The decay rate of the moving averages.
        eps: Added to both averages under the root. It sets the size of the first updates.

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.Adadelta())
        >>> print(module.get_params()["w"].round(3))
        0.995
    """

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
        gradient, step_square = update.decayed_gradient, update.slots["step_square"]
        square = update.slots["square"] * self.rho + gradient * gradient * (1 - self.rho)
        delta = sqrt((step_square + self.eps) / (square + self.eps)) * gradient
        step_square = step_square * self.rho + delta * delta * (1 - self.rho)
        return update.weight - update.lr * delta, {"square": square, "step_square": step_square}
