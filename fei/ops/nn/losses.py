"""Losses. Each is a mean over the rows that count, and has that count as a second output.

Those on logits never form a probability and then take its logarithm, so extreme logits stay accurate.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, require
from fei.graph.tracer import tracer
from fei.graph.types import Shape, agree
from fei.graph.validation import check_int, check_number
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math.arithmetic import floor
from fei.ops.math.exponential import log
from fei.ops.math.logic import where
from fei.ops.nn.activation import log_softmax, softplus
from fei.ops.tensor.creation import Iota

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


def strip_trailing_ones(shape: Shape) -> Shape:
    """A shape less its trailing axes of length 1, so that (N,) and (N, 1) compare equal."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def in_shape_of(target: Symbol, prediction: Symbol) -> Symbol:
    """Never broadcast: (N,) against (N, 1) would compare every row with every other."""
    if not agree(strip_trailing_ones(target.shape), strip_trailing_ones(prediction.shape)):
        raise ShapeNotAgree("the target must have the prediction's shape")
    return reshape(target, lengths(prediction))


def row_weights_of(weights: dict[str, Symbol], prediction: Symbol, rank: int) -> Symbol | None:
    """The row weights, if any, lined up with the prediction's leading axes, of which they may have up to `rank`."""
    if (rows := weights.get("row_weights")) is None:
        return None
    used = max(len(strip_trailing_ones(rows.shape)), min(rank, 1))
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


def mean_of(total: Symbol, shape: Sequence[DimSize], weights: Symbol | None) -> tuple[Symbol, Symbol]:
    """A total over its count: the sum of the weights, once they are broadcast to `shape`."""
    if weights is None:
        count = cast(product(shape), total.dtype)
        return total / count, count
    count = weights.sum() * product([size for size, dim in zip(shape, weights.shape, strict=True) if dim == 1])
    # Dividing by 0 in the branch that is not chosen would still make the gradients NaN.
    return where(count == 0, 0, total / where(count == 0, 1, count)), count


class Loss(Op):
    """The inputs start with the prediction and the labels. The count lets epochs and replicas combine means exactly."""

    output_count = 2


def _row_shape(logits: Symbol) -> list[DimSize]:
    if logits.ndim == 0:
        raise ShapeNotAgree("the logits have no axis of classes")
    return [*lengths(logits)[:-1], 1]


class SoftmaxCrossEntropy(Weighted, Loss, kind="softmax_cross_entropy"):
    ignore_label: int | None = None
    smoothing: float = 0.0
    promoted = slice(1)
    answers = Slot("labels", Role.INDEX)

    def usual_shapes(self, logits: Shape) -> dict[str, Shape]:
        return {"labels": logits[:-1], "row_weights": logits[:-1], "class_weights": logits[-1:]}

    def score(self, logits: Symbol, labels: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        shape, rows = _row_shape(logits), row_weights_of(weights, logits, logits.ndim - 1)
        classes = weights.get("class_weights")
        if classes is not None and not agree(classes.shape, logits.shape[-1:]):
            raise ShapeNotAgree(f"class_weights needs one number for each of the {logits.shape[-1]} classes")
        surprise = weighted(-log_softmax(logits), classes)

        if agree(strip_trailing_ones(labels.shape), strip_trailing_ones(logits.shape[:-1])):
            target, rows = self.one_hot(reshape(labels, shape), logits, rows)
            # Choosing, where multiplying by a one-hot would turn a logit of -inf into NaN.
            losses = where(target, surprise, 0)
        elif agree(labels.shape, logits.shape):
            if self.ignore_label is not None:
                raise ShapeNotAgree("ignore_label needs class ids. To leave out distributions, use row_weights")
            target = distributions(labels, logits, rows)
            losses = weighted(surprise, target)
        else:
            raise ShapeNotAgree(
                f"with the classes last, the labels need the shape {logits.shape[:-1]} for class ids, "
                f"or {logits.shape} for distributions"
            )

        if self.smoothing:
            uniform = surprise * self.smoothing / length(logits, -1)
            losses = uniform if self.smoothing == 1 else losses * (1 - self.smoothing) + uniform
        total = weighted(losses, rows).sum()
        if classes is not None:
            rows = weighted((cast(target, logits.dtype) * classes).sum(-1, keepdims=True), rows)
        return mean_of(total, shape, rows)

    def one_hot(self, labels: Symbol, logits: Symbol, rows: Symbol | None) -> tuple[Symbol, Symbol | None]:
        """Whether each class is its row's label, and the row weights with 0 for ignored labels."""
        ids, classes = cast(stop_gradient(labels), logits.dtype), length(logits, -1)
        if self.ignore_label is not None:
            rows = weighted(cast(ids != self.ignore_label, logits.dtype), rows)
        is_class = (ids >= 0) & (ids < classes) & (floor(ids) == ids)
        message = f"the label {{}} is not a class id: the logits have the classes 0 to {logits.shape[-1] - 1}"
        check_labels(is_class, rows, labels, message)
        return ids == cast(Iota()(classes), ids.dtype), rows


class SigmoidCrossEntropy(Weighted, Loss, kind="sigmoid_cross_entropy"):
    promoted = slice(1)
    answers = Slot("labels", Role.TARGET)

    def score(self, logits: Symbol, labels: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        rows = row_weights_of(weights, logits, logits.ndim)
        target = positive = probabilities(labels, logits, rows)
        if (factor := weights.get("positive_weight")) is not None:
            tail = logits.shape[max(logits.ndim - factor.ndim, 0) :]
            if not agree([None if dim == 1 else dim for dim in factor.shape], tail):
                raise ShapeNotAgree("positive_weight needs one number, or one for each class on the last axis")
            positive = target * factor
        # The usual max(x, 0) and |x| have kinks, which would give the wrong derivatives at a logit of 0.
        losses = weighted(softplus(-logits), positive) + weighted(softplus(logits), 1 - target)
        return mean_of(weighted(losses, rows).sum(), lengths(logits), rows)


class KLDivergence(Weighted, Loss, kind="kl_divergence"):
    def usual_shapes(self, logits: Shape) -> dict[str, Shape]:
        return {"target": logits, "row_weights": logits[:-1]}

    def score(self, logits: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        shape, rows = _row_shape(logits), row_weights_of(weights, logits, logits.ndim - 1)
        target = distributions(target, logits, rows)
        losses = weighted(log(where(target > 0, target, 1)) - log_softmax(logits), target)
        return mean_of(weighted(losses, rows).sum(), shape, rows)


class Regression(Weighted, Loss):
    """The mean over all elements of some penalty on the error."""

    def penalty(self, error: Symbol) -> Symbol:
        raise NotImplementedError

    def score(self, prediction: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        rows = row_weights_of(weights, prediction, prediction.ndim)
        penalties = self.penalty(tamed(prediction - in_shape_of(target, prediction), rows))
        return mean_of(weighted(penalties, rows).sum(), lengths(prediction), rows)


class MeanSquaredError(Regression, kind="mean_squared_error"):
    def penalty(self, error: Symbol) -> Symbol:
        return error * error


class MeanAbsoluteError(Regression, kind="mean_absolute_error"):
    def penalty(self, error: Symbol) -> Symbol:
        return abs(error)


class HuberLoss(Regression, kind="huber_loss"):
    delta: float = 1.0

    def penalty(self, error: Symbol) -> Symbol:
        return where(abs(error) <= self.delta, error * error * 0.5, (abs(error) - self.delta / 2) * self.delta)


@function
def softmax_cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    ignore_label: int | None = None,
    class_weights: Operand | None = None,
    row_weights: Operand | None = None,
    smoothing: float = 0,
    name: str | None = None,
) -> Symbol:
    """The mean of -log softmax(logits)[label], with the classes on the last axis.

    Labels are class ids, or distributions if they have the shape of the logits. `smoothing` moves that share of each
    label evenly onto all classes. A row's weight is its entry in `row_weights` times its label's in `class_weights`,
    or 0 for `ignore_label`. The mean divides by the sum of those weights, and is 0 when nothing counts.
    """
    names, weights = given(class_weights=class_weights, row_weights=row_weights)
    ignored = None if ignore_label is None else check_int(ignore_label, "ignore_label")
    op = SoftmaxCrossEntropy(names, ignored, check_number(smoothing, "smoothing", 0, 1))
    return op(logits, labels, *weights, name=name)


@function
def sigmoid_cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    row_weights: Operand | None = None,
    positive_weight: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """The mean over all elements of -y log p - (1 - y) log(1 - p), where p = sigmoid(logit) and y is from 0 to 1.

    `positive_weight`, one number or one for each class, scales the first term and leaves the mean's divisor alone.
    `row_weights` is as in `mean_squared_error`.
    """
    names, weights = given(row_weights=row_weights, positive_weight=positive_weight)
    return SigmoidCrossEntropy(names)(logits, labels, *weights, name=name)


@function
def kl_divergence(
    logits: Operand, target: Operand, *, row_weights: Operand | None = None, name: str | None = None
) -> Symbol:
    """target * (log target - log softmax(logits)), summed over the last axis and averaged over the rows.

    `target` holds probabilities, which may be 0. Log-probabilities serve as logits too.
    """
    names, weights = given(row_weights=row_weights)
    return KLDivergence(names)(logits, target, *weights, name=name)


@function
def mean_squared_error(
    prediction: Operand, target: Operand, *, row_weights: Operand | None = None, name: str | None = None
) -> Symbol:
    """The mean of (prediction - target)² over all elements.

    `row_weights` has the shape of the prediction's first axis, or of its first few, and the mean divides by the sum
    of the weights. A row of weight 0 does not count, even if its target is NaN. When nothing counts, the loss is 0.
    """
    names, weights = given(row_weights=row_weights)
    return MeanSquaredError(names)(prediction, target, *weights, name=name)


@function
def mean_absolute_error(
    prediction: Operand, target: Operand, *, row_weights: Operand | None = None, name: str | None = None
) -> Symbol:
    """The mean of |prediction - target| over all elements, with the `row_weights` of `mean_squared_error`."""
    names, weights = given(row_weights=row_weights)
    return MeanAbsoluteError(names)(prediction, target, *weights, name=name)


@function
def huber_loss(
    prediction: Operand,
    target: Operand,
    *,
    delta: float = 1,
    row_weights: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """The mean of error²/2 up to `delta`, and of delta * (|error| - delta/2) beyond, where outliers pull less.

    `row_weights` is as in `mean_squared_error`.
    """
    require(check_number(delta, "delta") > 0, f"delta must be above 0, not {delta}.")
    names, weights = given(row_weights=row_weights)
    return HuberLoss(names, float(delta))(prediction, target, *weights, name=name)
