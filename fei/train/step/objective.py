"""A loss as a weighted sum of means, so that batches of any size combine into the exact figure for all their rows."""

from collections.abc import Mapping, Sequence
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
from fei.train.step.loss_validation import refuse_outer_products, refuse_swapped, warn_of_double_softmax


@dataclass(frozen=True, eq=False)
class Term:
    """A built-in loss knows its `count`. Anything else is taken as a mean over the batch's rows."""

    weight: float
    mean: Symbol
    count: Symbol | None


class Objective:
    """The loss of a module. `heads` tells metrics what each output holds, and what the loss compares it with."""

    def __init__(self, loss: Symbol, outputs: Mapping[str, Symbol], labels: Mapping[str, Symbol]) -> None:
        refuse_swapped(outputs, loss)
        warn_of_double_softmax(loss)
        self.loss = loss
        self.terms = _split(loss)
        self.heads = analyze_outputs(outputs, loss, labels)
        self.sources: dict[object, list[MetricInputs]] = {}  # what scorers have worked out from the heads

    def write(self, step: StepBuilder, binding: Binding) -> Symbol:
        """Add the loss and its terms to a step's outputs, and give the loss. One with a shape is averaged."""
        refuse_outer_products(self.loss, step, binding)
        loss = step[self.loss].mean()
        step.output(self, loss)
        for i, term in enumerate(self.terms):
            if term.mean is not self.loss:
                step.output((self, "mean", i), step[term.mean].mean())
            if term.count is not None:
                step.output((self, "count", i), step[term.count])
        for head in self.heads.values():
            for symbol in (head.target, head.row_weights):
                if symbol is not None:
                    step.output((OutputInfo, symbol), step[symbol])
        return loss

    def measure(self, found: Mapping[Any, Array], rows: int) -> Array:
        """Each term's sum and count for one batch. These add up over batches."""
        totals = []
        for i in range(len(self.terms)):
            count = float(found.get((self, "count", i), rows))
            totals.append((float(found.get((self, "mean", i), found[self])) * count, count))
        return np.array(totals)

    def merged(self, parts: Sequence[Mapping[Any, Array]], rows: Sequence[int]) -> dict[Any, Array]:
        """What `write` would have given for a whole batch, from what it gave for its shares."""
        totals = np.sum([self.measure(*pair) for pair in zip(parts, rows, strict=True)], 0)
        found: dict[Any, Array] = {self: np.asarray(self.result(totals), parts[0][self].dtype)}
        for i, (total, count) in enumerate(totals):
            found |= {(self, "mean", i): np.asarray(total / count if count else 0.0), (self, "count", i): count}
        return found

    def result(self, totals: Array) -> float:
        """The loss over all the batches that were added up."""
        return (
            sum(
                term.weight * total / count
                for term, (total, count) in zip(self.terms, totals.tolist(), strict=True)
                if count
            )
            + 0.0
        )


def _factor(x: Symbol) -> float | None:
    op = x.node.op
    return float(op.value) if isinstance(op, ConstantOp) and op.value.ndim == 0 else None


def _split(loss: Symbol) -> list[Term]:
    """Follow sums and constant factors down to the losses inside. In reverse order, so each node is met once."""
    weights, terms = {loss: 1.0}, []
    for node in reversed(walk([loss])):
        for x in node.outputs:
            if (weight := weights.get(x)) is None:
                continue
            op, factors = node.op, [_factor(each) for each in node.inputs]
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
                terms.append(Term(weight, x, node.outputs[1] if isinstance(op, Loss) else None))
            for part, factor in parts:
                weights[part] = weights.get(part, 0) + weight * factor
    return terms if any(term.count is not None for term in terms) else [Term(1, loss, None)]
