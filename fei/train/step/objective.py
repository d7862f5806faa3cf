"""Splits a loss into a weighted sum of means, so that batches of any size combine into the exact overall loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fei.graph.core import ConstantOp, Symbol, walk
from fei.graph.types import Array
from fei.metrics.inputs import MetricInputs
from fei.metrics.output_analysis import OutputInfo, analyze_outputs
from fei.ops.base.elementwise import Identity
from fei.ops.math.arithmetic import Add, Divide, Multiply, Negative, Subtract
from fei.ops.nn.losses import Loss
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder
from fei.train.step.loss_validation import check_argument_order, check_label_broadcast, warn_if_double_softmax


@dataclass(frozen=True, eq=False)
class LossTerm:
    """One weighted mean in a loss. A built-in loss has a `count`; any other term is taken as a mean over samples."""

    weight: float
    mean: Symbol
    count: Symbol | None


class Objective:
    """A module's loss, split into terms. `output_infos` tells metrics the contents and labels of each output."""

    def __init__(self, loss: Symbol, outputs: Mapping[str, Symbol], labels: Mapping[str, Symbol]) -> None:
        check_argument_order(outputs, loss)
        warn_if_double_softmax(loss)
        self.loss = loss
        self.terms = _split(loss)
        self.output_infos = analyze_outputs(outputs, loss, labels)
        self.sources: dict[object, list[MetricInputs]] = {}  # cache of each metric's inputs, filled by `Scorer`

    def build(self, step: StepBuilder, binding: Binding) -> Symbol:
        """Adds the loss and its terms to a step's outputs, and returns the loss, averaged to a scalar."""
        check_label_broadcast(self.loss, step, binding)
        loss = step[self.loss].mean()
        step.output(self, loss)
        for i, term in enumerate(self.terms):
            if term.mean is not self.loss:
                step.output((self, "mean", i), step[term.mean].mean())
            if term.count is not None:
                step.output((self, "count", i), step[term.count])
        for info in self.output_infos.values():
            for symbol in (info.target, info.row_weights):
                if symbol is not None:
                    step.output((OutputInfo, symbol), step[symbol])
        return loss

    def measure(self, outputs: Mapping[Any, Array], batch_size: int) -> list[tuple[float, float]]:
        """Returns each term's sum and count for one batch. Both are additive over batches."""
        totals = []
        for i in range(len(self.terms)):
            count = float(outputs.get((self, "count", i), batch_size))
            totals.append((float(outputs.get((self, "mean", i), outputs[self])) * count, count))
        return totals

    def merged(self, parts: Sequence[Mapping[Any, Array]], sizes: Sequence[int]) -> dict[Any, Array]:
        """Combines the shards' results of `build` into those of the whole batch."""
        totals = np.sum([self.measure(*pair) for pair in zip(parts, sizes, strict=True)], 0)
        outputs: dict[Any, Array] = {self: np.asarray(self.result(totals), parts[0][self].dtype)}
        for i, (total, count) in enumerate(totals):
            outputs |= {(self, "mean", i): np.asarray(total / count if count else 0.0), (self, "count", i): count}
        return outputs

    def result(self, totals: Iterable[Sequence[float]]) -> float:
        """Returns the loss, given each term's sum and count."""
        loss = 0.0
        for term, (total, count) in zip(self.terms, totals, strict=True):
            if count:
                loss += term.weight * total / count
        return loss


def _factor(x: Symbol) -> float | None:
    op = x.node.op
    return float(op.value) if isinstance(op, ConstantOp) and op.value.ndim == 0 else None


def _split(loss: Symbol) -> list[LossTerm]:
    """Decomposes a loss through sums and constant factors. Reverse topological order visits each node once."""
    weights, terms = {loss: 1.0}, []
    for node in reversed(walk([loss])):
        for x in node.outputs:
            if (weight := weights.get(x)) is None:
                continue
            op, factors = node.op, [_factor(operand) for operand in node.inputs]
            parts: list[tuple[Symbol, float]] = []
            if isinstance(op, Add | Subtract):
                parts = [(node.inputs[0], 1), (node.inputs[1], 1 if isinstance(op, Add) else -1)]
            elif isinstance(op, Identity | Negative):
                parts = [(node.inputs[0], 1 if isinstance(op, Identity) else -1)]
            elif isinstance(op, Multiply | Divide) and factors[1]:
                parts = [(node.inputs[0], factors[1] if isinstance(op, Multiply) else 1 / factors[1])]
            elif isinstance(op, Multiply) and factors[0]:
                parts = [(node.inputs[1], factors[0])]
            else:
                terms.append(LossTerm(weight, x, node.outputs[1] if isinstance(op, Loss) else None))
            for part, factor in parts:
                weights[part] = weights.get(part, 0) + weight * factor
    return terms if any(term.count is not None for term in terms) else [LossTerm(1, loss, None)]
