"""The optimizer base class, gradient clipping, and the inputs of an update rule."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from fei.graph.core import Symbol, require
from fei.graph.graph import Graph
from fei.graph.validation import check_number
from fei.keywords import suggests_keywords
from fei.ops.math.arithmetic import maximum, minimum
from fei.ops.math.exponential import sqrt
from fei.optim.schedules import Rate
from fei.registry import Registry

OPTIMIZERS: Registry["Optimizer"] = Registry("optimizer")


@suggests_keywords
@dataclass(frozen=True)
class Update:
    """The inputs of an update rule for one parameter.

    Attributes:
        weight: The parameter's current value.
        gradient: Its gradient, rescaled and clipped, in the same shape.
        slots: Its optimizer state by name, each in the same shape.
        lr: The scalar learning rate, multiplied by the parameter's `lr_mult`.
        weight_decay: The weight decay, multiplied by the parameter's `wd_mult`.
        count: The scalar number of this update of the parameter, starting at 1.
        sparse: Whether the tensors hold only some rows of a sparse embedding's table. The rule must be elementwise.

    Example:
        >>> sgd = fei.optim.from_function(lambda update: update.weight - update.lr * update.gradient)
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> _ = module.train_step({"x": 2}, sgd(lr=0.25))
        >>> float(module.get_params()["w"])
        0.5
    """

    weight: Symbol
    gradient: Symbol
    slots: Mapping[str, Symbol]
    lr: Symbol
    weight_decay: float
    count: Symbol
    sparse: bool = False

    @property
    def decayed_gradient(self) -> Symbol:
        """`gradient + weight_decay * weight`: the gradient with L2 regularization."""
        return self.gradient + self.weight * self.weight_decay if self.weight_decay else self.gradient


@dataclass
class Optimizer:
    """Base class of optimizers: an update rule on symbols, and its hyperparameters.

    The module owns the optimizer state (the slots). A subclass defines `step`, and `slots` if it has state.
    In the built-in rules' formulas, w is a parameter, g its rescaled and clipped gradient, and t the update's number,
    starting at 1. State has the shape of w and starts at 0 unless stated otherwise.

    Args:
        lr: The learning rate: a number, or a function of the number of updates done so far, such as a `Schedule`.
        weight_decay: The L2 regularization coefficient, which the rule applies.
        clip_value: Clips each gradient element to ±`clip_value`, after `rescale_grad`.
        clip_norm: Scales the gradients down to a global L2 norm of at most `clip_norm`, after `clip_value`.
        rescale_grad: Multiplies the gradients, before any clipping.
        ema_decay: Keeps an exponential moving average of the weights, `Module.averaged`, with this decay per update.

    Example:
        >>> class Descent(fei.optim.Optimizer):
        ...     def step(self, update):
        ...         return update.weight - update.lr * update.decayed_gradient, {}
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, Descent(0.1, clip_value=1.5))
        >>> print(module.get_params()["w"].round(3))
        0.75
    """

    lr: Rate = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_value: float | None = None
    clip_norm: float | None = None
    rescale_grad: float = 1.0
    ema_decay: float | None = None

    def __post_init__(self) -> None:
        self.lr = self.lr if callable(self.lr) else check_number(self.lr, "lr", 0)
        self.weight_decay = check_number(self.weight_decay, "weight_decay", 0)
        self.rescale_grad = check_number(self.rescale_grad, "rescale_grad")
        self.clip_value = None if self.clip_value is None else check_number(self.clip_value, "clip_value", 0)
        self.clip_norm = None if self.clip_norm is None else check_number(self.clip_norm, "clip_norm", 0)
        self.ema_decay = None if self.ema_decay is None else check_number(self.ema_decay, "ema_decay", 0, 1)
        require(self.ema_decay != 1, "ema_decay must be below 1.")

    @property
    def kind(self) -> str:
        """The rule's identity. A module keeps its optimizer state until this changes."""
        return type(self).__qualname__

    def assign_rules(self, graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, "Optimizer"]:
        """Returns the optimizer whose `slots` and `step` apply to each parameter in `shapes`. By default, this one."""
        return dict.fromkeys(shapes, self)

    def slots(self) -> Mapping[str, float]:
        """The name and initial value of each state tensor. Each has its parameter's shape."""
        return {}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        """Returns one parameter's next value and its next state, by slot name."""
        raise NotImplementedError

    def rate(self, updates: int) -> float:
        """Returns the learning rate after `updates` updates."""
        return check_number(self.lr(updates) if callable(self.lr) else self.lr, "lr", 0)

    def signature(self) -> tuple[object, ...]:
        """Returns the cache key of the compiled step. It omits `lr`, which is an input of the step."""
        return (type(self), *[_hashable(value) for name, value in vars(self).items() if name != "lr"])

    def condition(self, gradients: Sequence[Symbol]) -> list[Symbol]:
        """Returns the gradients of all parameters, rescaled and clipped."""
        grads = [grad * self.rescale_grad for grad in gradients]
        if self.clip_value is not None:
            grads = [minimum(maximum(grad, -self.clip_value), self.clip_value) for grad in grads]
        if self.clip_norm is not None and grads:
            first, *others = ((grad * grad).sum() for grad in grads)
            scale = minimum(self.clip_norm / (sqrt(sum(others, first)) + 1e-6), 1)
            grads = [grad * scale for grad in grads]
        return grads


def _hashable(value: object) -> object:
    """Converts lists and dicts, which a user's hyperparameters may be, to tuples."""
    if isinstance(value, list):
        return tuple(_hashable(item) for item in value)
    return tuple((key, _hashable(item)) for key, item in value.items()) if isinstance(value, dict) else value
