"""How losses line up their labels and weights, and turn a total into a weighted mean."""

import math
from collections.abc import Sequence
from typing import ClassVar

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.op import Op, Role, Slot, tracer
from fei.graph.types import Shape, agree
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import Length, lengths, product
from fei.ops.math.logic import where

# Probabilities that were mixed or normalized in float32 can land this far outside [0, 1].
_ROUNDING = 1e-6


class Weighted(Op):
    """The inputs of a loss: the prediction, the labels, and then the optional weights that `weights` names."""

    weights: tuple[str, ...] = ()
    operands, promoted = "float", slice(2)
    answers: ClassVar[Slot] = Slot("target", Role.TARGET)

    @property
    def slots(self) -> Sequence[Slot | None]:
        return (None, self.answers, *(Slot(name, Role.TARGET) for name in self.weights))

    def accepts(self, count: int) -> bool:
        return count == 2 + len(self.weights)

    def usual_shapes(self, prediction: Shape) -> dict[str, Shape]:
        """The shapes of the other inputs, by slot, for variables that do not declare theirs."""
        return {self.answers.name: prediction, "row_weights": prediction[:1]}

    def infer_inputs(self, prediction: Symbol | None, target: Symbol | None, *_: Symbol | None) -> list[Shape | None]:
        if prediction is None:
            return [target.shape] if target is not None and self.answers.role is Role.TARGET else []
        shapes = self.usual_shapes(prediction.shape)
        return [None, *(shapes.get(name) for name in (self.answers.name, *self.weights))]

    def expand(self, prediction: Symbol, target: Symbol, *weights: Symbol) -> tuple[Symbol, Symbol]:
        named = {name: cast(each, prediction.dtype) for name, each in zip(self.weights, weights, strict=True)}
        for name, each in named.items():
            is_weight = (each >= 0) & (each < math.inf)
            tracer().check(~is_weight, each, f"{name} must be finite and 0 or more, not {{}}")
        return self.score(prediction, target, named)

    def score(self, prediction: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        """The mean and the count."""
        raise NotImplementedError


def given(**weights: Operand | None) -> tuple[tuple[str, ...], list[Operand]]:
    """The names and the values of the weights that are not None."""
    present = {name: each for name, each in weights.items() if each is not None}
    return tuple(present), list(present.values())


def without_ones(shape: Shape) -> Shape:
    """A shape less its trailing axes of length 1, so that (N,) and (N, 1) compare equal."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def in_shape_of(target: Symbol, prediction: Symbol) -> Symbol:
    """Never broadcast: (N,) against (N, 1) would compare every row with every other."""
    if not agree(without_ones(target.shape), without_ones(prediction.shape)):
        raise ShapeNotAgree("the target must have the prediction's shape")
    return reshape(target, lengths(prediction))


def row_weights_of(weights: dict[str, Symbol], prediction: Symbol, rank: int) -> Symbol | None:
    """The row weights, if any, lined up with the prediction's leading axes, of which they may have up to `rank`."""
    if (rows := weights.get("row_weights")) is None:
        return None
    used = max(len(without_ones(rows.shape)), min(rank, 1))
    if used > rank or not agree((*rows.shape, 1)[:used], prediction.shape[:used]):
        shapes = " or ".join(str(prediction.shape[:count]) for count in range(min(rank, 1), rank + 1))
        raise ShapeNotAgree(f"row_weights needs the shape {shapes}")
    return reshape(rows, [*lengths(prediction)[:used], *[1] * (prediction.ndim - used)])


def check_labels(is_good: Symbol, rows: Symbol | None, values: Symbol, message: str) -> None:
    """Check the labels of the rows that count. The others may hold anything, as padding does."""
    tracer().check(~is_good if rows is None else ~is_good & (rows != 0), values, message)


def probabilities(labels: Symbol, logits: Symbol, rows: Symbol | None) -> Symbol:
    """Labels in the shape of the logits, which must lie in [0, 1]."""
    labels = in_shape_of(labels, logits)
    values = cast(labels, logits.dtype)
    is_probability = (values >= -_ROUNDING) & (values <= 1 + _ROUNDING)
    check_labels(is_probability, rows, labels, "the label {} is not a probability: it must be from 0 to 1")
    return tamed(values, rows)


def distributions(labels: Symbol, logits: Symbol, rows: Symbol | None) -> Symbol:
    """`probabilities` of the classes on the last axis."""
    target = probabilities(labels, logits, rows)
    if logits.ndim == 1:
        # This may well be one logit for each row, which would be taken for one row of many classes.
        message = "the labels add up to {}, not 1. For one logit in each row, use sigmoid_cross_entropy"
        tracer().check(abs(target.sum() - 1) > 0.01, target.sum(), message)
    return target


def tamed(x: Symbol, weight: Symbol | None) -> Symbol:
    """x, with 0 for an infinity or NaN whose weight is 0. Multiplying by that weight would give NaN."""
    return x if weight is None else where((weight != 0) | (abs(x) < math.inf), x, 0)


def weighted(x: Symbol, weight: Symbol | None) -> Symbol:
    """weight * x, where a weight of 0 always gives 0."""
    return x if weight is None else tamed(x, weight) * weight


def mean_of(total: Symbol, shape: Sequence[Length], weights: Symbol | None) -> tuple[Symbol, Symbol]:
    """A total over its count: the sum of the weights, once they are broadcast to `shape`."""
    if weights is None:
        count = cast(product(shape), total.dtype)
        return total / count, count
    count = weights.sum() * product([size for size, dim in zip(shape, weights.shape, strict=True) if dim == 1])
    # Dividing by 0 in the branch that is not chosen would still make the gradients NaN.
    return where(count == 0, 0, total / where(count == 0, 1, count)), count
