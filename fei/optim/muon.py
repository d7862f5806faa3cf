"""Muon: momentum that is orthogonalized with matmuls alone, and AdamW for the parameters that are not matrices."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fei.graph.core import Role, Symbol, require
from fei.graph.graph import Graph
from fei.graph.types import static_shape
from fei.graph.validation import check_int, check_number
from fei.name_patterns import match
from fei.ops.math.arithmetic import Add, maximum
from fei.ops.math.exponential import sqrt
from fei.ops.tensor.indexing import Index
from fei.optim.adam import AdamW
from fei.optim.optimizer import OPTIMIZERS, Optimizer, Update


@OPTIMIZERS.register("muon")
@dataclass(kw_only=True)
class Muon(Optimizer):
    """Muon: moves each weight matrix along its momentum, with all singular values brought close to 1.

    A convolution's filters count as a matrix with one row each. Vectors, embeddings, other tensors, and the parameters
    in `adamw` are updated by `AdamW`. `Module.update_rules` lists which parameter gets which.

    The update rule for a matrix, in the notation of `Optimizer`::

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g if nesterov else m
        x = x / max(norm(x), eps)
        x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x    # ns_steps times: Newton-Schulz
        w = w - lr * (scale * x + weight_decay * w)

    Args:
        lr: The learning rate, or a schedule. `Optimizer` describes `rescale_grad` and clipping.
        weight_decay: The decoupled weight decay of both rules. Its default is 0.1.
        momentum: The decay rate of m, at least 0 and below 1.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: (a, b, c).
        ns_steps: The number of Newton-Schulz iterations, from 1 to 99.
        eps: The smallest norm to divide by.
        adjust_lr_fn: With "original", scale is sqrt(max(1, rows / columns)). With "match_rms_adamw" it is
            0.2 * sqrt(max(rows, columns)), so that a learning rate which suits AdamW suits both rules.
        adamw: Names, layers or globs of further parameters for AdamW, such as the head.
        adamw_lr_mult: AdamW's learning rate, as a multiple of `lr`.
        adamw_betas: AdamW's `betas`.
        adamw_eps: AdamW's `eps`.

    Example:
        >>> loss = sym.sum(sym.variable("w", init=np.zeros((2, 2))) * sym.variable("x"))  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": (2, 2)})
        >>> _ = module.train_step({"x": np.diag([100.0, 10.0])}, fei.optim.Muon(1))
        >>> print(module.get_params()["w"].diagonal().round(1))
        [-0.7 -0.7]
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: int = 5
    eps: float = 1e-7
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"
    adamw: str | tuple[str, ...] = ()
    adamw_lr_mult: float = 1.0
    adamw_betas: tuple[float, float] = (0.9, 0.999)
    adamw_eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.momentum, self.eps = check_number(self.momentum, "momentum", 0, 1), check_number(self.eps, "eps", 0)
        require(self.momentum < 1, "momentum must be below 1.")
        require(self.eps > 0, "eps must be above 0, since a gradient may be 0.")
        require(check_int(self.ns_steps, "ns_steps", 1) < 100, "ns_steps must be below 100.")
        is_triple = isinstance(self.ns_coefficients, tuple | list) and len(self.ns_coefficients) == 3
        require(is_triple, "ns_coefficients must be three numbers.")
        a, b, c = (check_number(x, "each of ns_coefficients") for x in self.ns_coefficients)
        self.ns_coefficients = a, b, c
        message = f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {self.adjust_lr_fn!r:.80}."
        require(self.adjust_lr_fn in ("original", "match_rms_adamw"), message)
        self.adamw = tuple(self.adamw) if isinstance(self.adamw, tuple | list) else (self.adamw,)
        require(all(isinstance(x, str) for x in self.adamw), f"adamw takes names or globs, not {self.adamw!r:.80}.")
        self.adamw_lr_mult = check_number(self.adamw_lr_mult, "adamw_lr_mult", 0)
        self.adamw_betas = self._adamw().betas

    @property
    def kind(self) -> str:
        return f"{super().kind}{sorted(self.adamw) or ''}"  # a parameter that changes its rule needs new state

    def _adamw(self) -> AdamW:
        return _ScaledAdamW(betas=self.adamw_betas, eps=self.adamw_eps, lr_mult=self.adamw_lr_mult)

    def assign_rules(self, graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Optimizer]:
        others = _embeddings(graph) | {name for x in self.adamw for name in match(x, graph.variables, "adamw")}

        def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
            role = graph.role(name)
            is_weight = role is Role.WEIGHT or (role is None and len(shape) == 2)
            return is_weight and name not in others and len(shape) > 1 and min(_flattened(shape)) > 1

        adamw = self._adamw()
        return {name: self if is_matrix(name, shape) else adamw for name, shape in shapes.items()}

    def slots(self) -> Mapping[str, float]:
        return {"momentum": 0}

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        weight, new_part = update.weight, update.gradient * (1 - self.momentum)
        momentum = update.slots["momentum"] * self.momentum + new_part
        direction = momentum * self.momentum + new_part if self.nesterov else momentum
        rows, columns = _flattened(shape := static_shape(weight.shape))
        scale = max(1, rows / columns) if self.adjust_lr_fn == "original" else 0.2**2 * max(rows, columns)
        delta = self._orthogonalize(direction.reshape(rows, columns), rows > columns).reshape(shape)
        delta = delta * (update.lr * math.sqrt(scale))
        if update.weight_decay:
            delta = delta + weight * (update.lr * update.weight_decay)
        return weight - delta, {"momentum": momentum}

    def _orthogonalize(self, x: Symbol, is_tall: bool) -> Symbol:
        """The Newton-Schulz iteration, on the smaller of the two Gram matrices."""
        a, b, c = self.ns_coefficients
        x = x / maximum(sqrt((x * x).sum()), self.eps)
        for _ in range(self.ns_steps):
            gram = x.T @ x if is_tall else x @ x.T
            polynomial = gram * b + (gram @ gram) * c
            x = x * a + (x @ polynomial if is_tall else polynomial @ x)
        return x


@dataclass(kw_only=True)
class _ScaledAdamW(AdamW):
    """AdamW at a multiple of the step's learning rate."""

    lr_mult: float = 1.0

    @property
    def kind(self) -> str:
        return "AdamW"

    def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
        return super().step(dataclasses.replace(update, lr=update.lr * self.lr_mult))


def _flattened(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _embeddings(graph: Graph) -> set[str]:
    """The variables whose rows are looked up, and those that are only added, as position embeddings are."""
    tables, not_only_added = set(), set()
    for node in graph.nodes:
        names = [graph.names[x.node] for x in node.inputs]
        roles = [slot and slot.role for slot in node.op.slots]
        if isinstance(node.op, Index) or (len(names) == 2 and Role.INDEX in roles):
            tables.update(names)
        if not isinstance(node.op, Add):
            not_only_added.update(names)
    return tables | (graph.variables.keys() - not_only_added)
