"""Adam, AdamW and Adamax, with PyTorch's argument names, defaults and formulas, and LAMB."""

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


def _bias_correction(beta: float, count: Symbol) -> Symbol | float:
    """Returns 1 - beta ** count. It uses expm1: in float32, subtraction loses four digits at beta = 0.999."""
    return -expm1(count * math.log(beta)) if beta else 1.0


@dataclass(kw_only=True)
class _AdamBase(Optimizer):
    """Base class of optimizers that keep moving averages of the gradient's first and second moments."""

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

    def _adam_delta(self, update: Update, gradient: Symbol, rate: Symbol | float) -> tuple[Symbol, dict[str, Symbol]]:
        """Returns Adam's update at the learning rate `rate`, and the next state.

        Both bias corrections are computed as scalars, which leaves one division for each element.
        """
        (beta1, beta2), slots = self.betas, dict(update.slots)
        mean = slots["mean"] = slots["mean"] * beta1 + gradient * (1 - beta1)
        square = slots["square"] = slots["square"] * beta2 + gradient * gradient * (1 - beta2)
        if "largest" in slots:
            square = slots["largest"] = maximum(slots["largest"], square)
        scale = 1 / sqrt(_bias_correction(beta2, update.count)) if beta2 else 1.0
        denom = sqrt(square) * scale + (self.eps * scale if update.sparse else self.eps)
        return mean * (rate / _bias_correction(beta1, update.count)) / denom, slots


@OPTIMIZERS.register("adam")
@dataclass(kw_only=True)
class Adam(_AdamBase):
    """Adam: divides the gradient's first moment by the root of its second, both bias-corrected.

    The update rule, in the notation of `Optimizer`::

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    For the rows of a sparse embedding, the denominator is (sqrt(v) + eps) / sqrt(1 - beta2**t), as in PyTorch's
    SparseAdam.

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        betas: The decay rates (beta1, beta2) of m and v, each at least 0 and below 1.
        eps: Added to the denominator.
        amsgrad: Whether the denominator uses the maximum of all v so far (AMSGrad).

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.Adam(0.1))
        >>> print(module.get_params()["w"].round(3))
        0.807
    """

    amsgrad: bool = False

    def slots(self) -> Mapping[str, float]:
        return {**super().slots(), "largest": 0} if self.amsgrad else super().slots()

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        delta, slots = self._adam_delta(update, update.decayed_gradient, update.lr)
        return update.weight - delta, slots


@OPTIMIZERS.register("adamw")
@dataclass(kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, which does not enter the moments.

    The update rule, in the notation of `Optimizer`::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w)

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `rescale_grad` and clipping.
        weight_decay: The decoupled weight decay. Its default is 0.01.
        betas: The decay rates (beta1, beta2) of m and v, each at least 0 and below 1.
        eps: Added to the denominator.
        amsgrad: Whether the denominator uses the maximum of all v so far (AMSGrad).

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.AdamW(0.1, weight_decay=0.5))
        >>> print(module.get_params()["w"].round(3))
        0.714
    """

    weight_decay: float = 1e-2

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        delta, slots = self._adam_delta(update, update.gradient, update.lr)
        if update.weight_decay:  # Multiplying by 1 - lr * decay would round a small decay away in float32.
            delta = delta + update.weight * (update.lr * update.weight_decay)
        return update.weight - delta, slots


@OPTIMIZERS.register("adamax")
@dataclass
class Adamax(_AdamBase):
    """Adamax: Adam with an exponentially weighted infinity norm in place of the second moment.

    The update rule, in the notation of `Optimizer`::

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w = w - lr * m / (1 - beta1**t) / u

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        betas: The decay rates (beta1, beta2) of m and u, each at least 0 and below 1.
        eps: Keeps the denominator above 0.

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.Adamax(0.1))
        >>> print(module.get_params()["w"].round(3))
        0.826
    """

    lr: Rate = 2e-3

    def slots(self) -> Mapping[str, float]:
        return {"mean": 0, "peak": 0}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        (beta1, beta2), gradient = self.betas, update.decayed_gradient
        mean = update.slots["mean"] * beta1 + gradient * (1 - beta1)
        peak = maximum(update.slots["peak"] * beta2, abs(gradient) + self.eps)
        rate = update.lr / _bias_correction(beta1, update.count)
        return update.weight - rate * mean / peak, {"mean": mean, "peak": peak}


@OPTIMIZERS.register("lamb")
@dataclass(kw_only=True)
class LAMB(_AdamBase):
    """LAMB: AdamW's update, scaled by a layer-wise trust ratio.

    The update rule, in the notation of `Optimizer`::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        d = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w = w - lr * norm(w) / norm(d) * d    # L2 norms of one parameter; the ratio is 1 if either is 0

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `weight_decay`, `rescale_grad` and clipping.
        betas: The decay rates (beta1, beta2) of m and v, each at least 0 and below 1.
        eps: Added to the denominator.

    Example:
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, fei.optim.LAMB(0.1))
        >>> print(module.get_params()["w"].round(3))
        0.81
    """

    eps: float = 1e-6

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        weight = update.weight
        direction, slots = self._adam_delta(update, update.gradient, 1.0)
        if update.weight_decay:
            direction = direction + weight * update.weight_decay
        weight_norm, update_norm = sqrt((weight * weight).sum()), sqrt((direction * direction).sum())
        trust_ratio = where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)
        return weight - direction * (update.lr * trust_ratio), slots
