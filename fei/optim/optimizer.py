"""What every optimizer has: a rate, weight decay, and the treatment of gradients before its own rule."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from fei.graph.core import Symbol
from fei.graph.validation import check_number
from fei.ops.math.arithmetic import maximum, minimum
from fei.ops.math.exponential import sqrt
from fei.optim.schedules import Rate
from fei.registry import Registry

OPTIMIZERS: Registry["Optimizer"] = Registry("optimizer")


@dataclass(frozen=True)
class Update:
    """What a rule is given for one weight."""

    weight: Symbol
    gradient: Symbol
    slots: Mapping[str, Symbol]
    lr: Symbol  # with the weight's lr_mult
    weight_decay: float  # with its wd_mult
    count: Symbol  # of this weight's updates, from 1

    @property
    def decayed_gradient(self) -> Symbol:
        """The gradient with the L2 penalty's added."""
        return self.gradient + self.weight * self.weight_decay if self.weight_decay else self.gradient


@dataclass
class Optimizer:
    """Settings only: the module owns the slots. A subclass defines `step`, and `slots` if it keeps any.

    `lr` is a number, or a function of the number of updates done so far. Gradients are multiplied by
    `rescale_grad`, then clipped to ±`clip_value`, then scaled down to a global norm of at most `clip_norm`.
    """

    lr: Rate = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_value: float | None = None
    clip_norm: float | None = None
    rescale_grad: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.lr):
            self.lr = check_number(self.lr, "lr", 0)
        self.weight_decay = check_number(self.weight_decay, "weight_decay", 0)
        self.rescale_grad = check_number(self.rescale_grad, "rescale_grad")
        self.clip_value = None if self.clip_value is None else check_number(self.clip_value, "clip_value", 0)
        self.clip_norm = None if self.clip_norm is None else check_number(self.clip_norm, "clip_norm", 0)

    @property
    def kind(self) -> str:
        """A module's slots carry on while this stays equal, and start afresh when it changes."""
        return type(self).__qualname__

    def slots(self) -> Mapping[str, float]:
        """The starting value of each tensor that is kept beside a weight, in its shape."""
        return {}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        """The next weight, and its next slots."""
        raise NotImplementedError

    def rate(self, updates: int) -> float:
        """The learning rate after some updates."""
        return check_number(self.lr(updates) if callable(self.lr) else self.lr, "lr", 0)

    def signature(self) -> tuple[object, ...]:
        """Equal for optimizers that compile to the same step. The rate is an input, so it is no part of this."""
        return (type(self), *[_hashable(value) for name, value in vars(self).items() if name != "lr"])

    def condition(self, gradients: Sequence[Symbol]) -> list[Symbol]:
        """All the gradients, rescaled and clipped."""
        result = [each * self.rescale_grad for each in gradients]
        if self.clip_value is not None:
            result = [minimum(maximum(each, -self.clip_value), self.clip_value) for each in result]
        if self.clip_norm is not None and result:
            first, *others = ((each * each).sum() for each in result)
            scale = minimum(self.clip_norm / (sqrt(sum(others, first)) + 1e-6), 1)
            result = [each * scale for each in result]
        return result


def _hashable(setting: object) -> object:
    """A user's optimizer may hold its settings in lists and dicts."""
    if isinstance(setting, list):
        return tuple(_hashable(each) for each in setting)
    return tuple((key, _hashable(each)) for key, each in setting.items()) if isinstance(setting, dict) else setting
