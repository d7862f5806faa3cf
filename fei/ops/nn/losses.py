"""Loss functions. Each is a weighted mean, and has its divisor (the count) as a second output.

Losses on logits never take the logarithm of a probability, so they stay accurate for extreme logits.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, require
from fei.graph.tracer import tracer
from fei.graph.types import INT64, Shape, agree
from fei.graph.validation import check_int, check_number
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math.arithmetic import floor
from fei.ops.math.exponential import log
from fei.ops.math.logic import where
from fei.ops.nn.activation import log_softmax, softplus
from fei.ops.nn.ensemble import EnsembleMean
from fei.ops.nn.linear_loss import output_layer
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take
from fei.ops.tensor.manipulation import repeat_axis

# Probabilities that were mixed or normalized in float32 can land this far outside [0, 1].
_TOLERANCE = 1e-6


class Loss(Op):
    """Base class for losses. The inputs start with the prediction and the labels.

    The outputs are the mean loss and its divisor, which lets epochs and replicas combine means exactly.
    """

    output_count = 2


class WeightedLoss(Loss):
    """Base class for the built-in losses. The inputs after the labels are the weights that `weights` names."""

    weights: tuple[str, ...] = ()
    operands, promoted = "float", slice(2)
    label_slot: ClassVar[Slot] = Slot("target", Role.TARGET)

    @property
    def slots(self) -> Sequence[Slot | None]:
        return (None, self.label_slot, *(Slot(name, Role.TARGET) for name in self.weights))

    def accepts(self, count: int) -> bool:
        return count == 2 + len(self.weights)

    def default_shapes(self, prediction: Shape) -> dict[str, Shape]:
        """The shapes of the labels and weights, by slot name, for variables that declare none."""
        return {self.label_slot.name: prediction, "row_weights": prediction[:1]}

    def infer_inputs(self, prediction: Symbol | None, target: Symbol | None, *_: Symbol | None) -> list[Shape | None]:
        if prediction is None:
            return [target.shape] if target is not None and self.label_slot.role is Role.TARGET else []
        shapes = self.default_shapes(prediction.shape)
        return [None, *(shapes.get(name) for name in (self.label_slot.name, *self.weights))]

    def expand(self, prediction: Symbol, target: Symbol, *weights: Symbol) -> tuple[Symbol, Symbol]:
        named = {name: cast(weight, prediction.dtype) for name, weight in zip(self.weights, weights, strict=True)}
        for name, weight in named.items():
            is_weight = (weight >= 0) & (weight < math.inf)
            tracer().check(~is_weight, weight, f"{name} must be finite and 0 or more, not {{}}")
        if tracer().train and isinstance(prediction.node.op, EnsembleMean):
            return self._of_members(prediction.node.inputs[0], target, named)
        return self.mean_and_count(prediction, target, named)

    def _of_members(self, members: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        """The mean of the members' losses, as the loss of one batch that holds every member's rows."""
        count, rows, *rest = lengths(members)
        if "row_weights" in weights and weights["row_weights"].ndim:
            weights = weights | {"row_weights": repeat_axis(weights["row_weights"], 0, count, tiled=True)}
        target = repeat_axis(target, 0, count, tiled=True)
        mean, total = self.mean_and_count(reshape(members, [count * rows, *rest]), target, weights)
        return mean, total / count

    def mean_and_count(self, prediction: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        """The mean loss and its divisor."""
        raise NotImplementedError


def _given_weights(**weights: Operand | None) -> tuple[tuple[str, ...], list[Operand]]:
    """The names and the values of the weights that are not None."""
    present = {name: weight for name, weight in weights.items() if weight is not None}
    return tuple(present), list(present.values())


def strip_trailing_ones(shape: Shape) -> Shape:
    """A shape without its trailing axes of size 1, so that (N,) and (N, 1) compare equal."""
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def _reshape_target(target: Symbol, prediction: Symbol) -> Symbol:
    """The target in the prediction's shape. Broadcasting (N,) against (N, 1) would compare all pairs."""
    if not agree(strip_trailing_ones(target.shape), strip_trailing_ones(prediction.shape)):
        raise ShapeError("the target must have the prediction's shape")
    return reshape(target, lengths(prediction))


def _sample_weights(weights: dict[str, Symbol], prediction: Symbol, rank: int) -> Symbol | None:
    """`row_weights`, if given, reshaped to broadcast against the prediction. It may have up to `rank` axes."""
    if (sample_weights := weights.get("row_weights")) is None:
        return None
    weight_rank = max(len(strip_trailing_ones(sample_weights.shape)), min(rank, 1))
    if weight_rank > rank or not agree((*sample_weights.shape, 1)[:weight_rank], prediction.shape[:weight_rank]):
        shapes = " or ".join(str(prediction.shape[:count]) for count in range(min(rank, 1), rank + 1))
        raise ShapeError(f"row_weights needs the shape {shapes}")
    return reshape(sample_weights, [*lengths(prediction)[:weight_rank], *[1] * (prediction.ndim - weight_rank)])


def _check_labels(is_valid: Symbol, sample_weights: Symbol | None, values: Symbol, message: str) -> None:
    """Check the labels of the samples with nonzero weight. The others, such as padding, may hold anything."""
    tracer().check(~is_valid if sample_weights is None else ~is_valid & (sample_weights != 0), values, message)


def _checked_probabilities(labels: Symbol, logits: Symbol, sample_weights: Symbol | None) -> Symbol:
    """Labels in the shape of the logits, which must lie in [0, 1]."""
    labels = _reshape_target(labels, logits)
    values = cast(labels, logits.dtype)
    is_probability = (values >= -_TOLERANCE) & (values <= 1 + _TOLERANCE)
    _check_labels(is_probability, sample_weights, labels, "the label {} is not a probability: it must be from 0 to 1")
    return _mask_nonfinite(values, sample_weights)


def _checked_distributions(labels: Symbol, logits: Symbol, sample_weights: Symbol | None) -> Symbol:
    """`_checked_probabilities`, for a distribution over the classes on the last axis."""
    target = _checked_probabilities(labels, logits, sample_weights)
    if logits.ndim == 1:
        # This may be one logit for each sample, mistaken for one sample with many classes.
        message = "the labels add up to {}, not 1. For one logit in each row, use sigmoid_cross_entropy"
        tracer().check(abs(target.sum() - 1) > 0.01, target.sum(), message)
    return target


def _mask_nonfinite(x: Symbol, weight: Symbol | None) -> Symbol:
    """Replace infinity and NaN by 0 where the weight is 0, since multiplying them by 0 would give NaN."""
    return x if weight is None else where((weight != 0) | (abs(x) < math.inf), x, 0)


def _weighted(x: Symbol, weight: Symbol | None) -> Symbol:
    """weight * x, where a weight of 0 always gives 0."""
    return x if weight is None else _mask_nonfinite(x, weight) * weight


def _weighted_mean(total: Symbol, shape: Sequence[DimSize], weights: Symbol | None) -> tuple[Symbol, Symbol]:
    """The total divided by the count, and that count: the sum of the weights, broadcast to `shape`."""
    if weights is None:
        count = cast(product(shape), total.dtype)
        return total / count, count
    count = weights.sum() * product([size for size, dim in zip(shape, weights.shape, strict=True) if dim == 1])
    # Dividing by 0 in the unselected branch would still make the gradients NaN.
    return where(count == 0, 0, total / where(count == 0, 1, count)), count


def _per_sample_shape(logits: Symbol) -> list[DimSize]:
    if logits.ndim == 0:
        raise ShapeError("the logits have no axis of classes")
    return [*lengths(logits)[:-1], 1]


class SoftmaxCrossEntropy(WeightedLoss, kind="softmax_cross_entropy"):
    ignore_label: int | None = None
    smoothing: float = 0.0
    promoted = slice(1)
    label_slot = Slot("labels", Role.INDEX)

    def default_shapes(self, logits: Shape) -> dict[str, Shape]:
        return {"labels": logits[:-1], "row_weights": logits[:-1], "class_weights": logits[-1:]}

    def mean_and_count(self, logits: Symbol, labels: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        shape, sample_weights = _per_sample_shape(logits), _sample_weights(weights, logits, logits.ndim - 1)
        classes = weights.get("class_weights")
        if classes is not None and not agree(classes.shape, logits.shape[-1:]):
            raise ShapeError(f"class_weights needs one number for each of the {logits.shape[-1]} classes")
        nll = _weighted(-log_softmax(logits), classes)

        if agree(strip_trailing_ones(labels.shape), strip_trailing_ones(logits.shape[:-1])):
            ids, is_class, sample_weights = self.class_ids(reshape(labels, shape), logits, sample_weights)
            if not self.smoothing and (layer := output_layer(logits)):
                if classes is not None:
                    sample_weights = _weighted(take(classes, cast(where(is_class, ids, 0), INT64), 0), sample_weights)
                counts = is_class if self.ignore_label is None else is_class & (ids != self.ignore_label)
                losses = layer.cross_entropy(where(counts, ids, -1))
                return _weighted_mean(_weighted(losses, sample_weights).sum(), shape, sample_weights)
            target = ids == cast(Iota()(length(logits, -1)), ids.dtype)
            # Select with `where`: multiplying by a one-hot would turn a logit of -inf into NaN.
            losses = where(target, nll, 0)
        elif agree(labels.shape, logits.shape):
            if self.ignore_label is not None:
                raise ShapeError("ignore_label needs class ids. To leave out distributions, use row_weights")
            target = _checked_distributions(labels, logits, sample_weights)
            losses = _weighted(nll, target)
        else:
            raise ShapeError(
                f"with the classes last, the labels need the shape {logits.shape[:-1]} for class ids, "
                f"or {logits.shape} for distributions"
            )

        if self.smoothing:
            uniform = nll * self.smoothing / length(logits, -1)
            losses = uniform if self.smoothing == 1 else losses * (1 - self.smoothing) + uniform
        total = _weighted(losses, sample_weights).sum()
        if classes is not None:
            sample_weights = _weighted((cast(target, logits.dtype) * classes).sum(-1, keepdims=True), sample_weights)
        return _weighted_mean(total, shape, sample_weights)

    def class_ids(
        self, labels: Symbol, logits: Symbol, sample_weights: Symbol | None
    ) -> tuple[Symbol, Symbol, Symbol | None]:
        """The labels as floats, whether each is a class, and the sample weights with 0 for ignored labels."""
        ids, classes = cast(stop_gradient(labels), logits.dtype), length(logits, -1)
        if self.ignore_label is not None:
            sample_weights = _weighted(cast(ids != self.ignore_label, logits.dtype), sample_weights)
        is_class = (ids >= 0) & (ids < classes) & (floor(ids) == ids)
        message = f"the label {{}} is not a class id: the logits have the classes 0 to {logits.shape[-1] - 1}"
        _check_labels(is_class, sample_weights, labels, message)
        return ids, is_class, sample_weights


class SigmoidCrossEntropy(WeightedLoss, kind="sigmoid_cross_entropy"):
    promoted = slice(1)
    label_slot = Slot("labels", Role.TARGET)

    def mean_and_count(self, logits: Symbol, labels: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        sample_weights = _sample_weights(weights, logits, logits.ndim)
        target = positive = _checked_probabilities(labels, logits, sample_weights)
        if (factor := weights.get("positive_weight")) is not None:
            tail = logits.shape[max(logits.ndim - factor.ndim, 0) :]
            if not agree([None if dim == 1 else dim for dim in factor.shape], tail):
                raise ShapeError("positive_weight needs one number, or one for each class on the last axis")
            positive = target * factor
        # The usual form with max(x, 0) and |x| would give wrong derivatives at a logit of 0.
        losses = _weighted(softplus(-logits), positive) + _weighted(softplus(logits), 1 - target)
        return _weighted_mean(_weighted(losses, sample_weights).sum(), lengths(logits), sample_weights)


class KLDivergence(WeightedLoss, kind="kl_divergence"):
    def default_shapes(self, logits: Shape) -> dict[str, Shape]:
        return {"target": logits, "row_weights": logits[:-1]}

    def mean_and_count(self, logits: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        shape, sample_weights = _per_sample_shape(logits), _sample_weights(weights, logits, logits.ndim - 1)
        target = _checked_distributions(target, logits, sample_weights)
        losses = _weighted(log(where(target > 0, target, 1)) - log_softmax(logits), target)
        return _weighted_mean(_weighted(losses, sample_weights).sum(), shape, sample_weights)


class RegressionLoss(WeightedLoss):
    """Base class for losses that average an elementwise penalty on the error."""

    def penalty(self, error: Symbol) -> Symbol:
        raise NotImplementedError

    def mean_and_count(self, prediction: Symbol, target: Symbol, weights: dict[str, Symbol]) -> tuple[Symbol, Symbol]:
        sample_weights = _sample_weights(weights, prediction, prediction.ndim)
        penalties = self.penalty(_mask_nonfinite(prediction - _reshape_target(target, prediction), sample_weights))
        return _weighted_mean(_weighted(penalties, sample_weights).sum(), lengths(prediction), sample_weights)


class MeanSquaredError(RegressionLoss, kind="mean_squared_error"):
    def penalty(self, error: Symbol) -> Symbol:
        return error * error


class MeanAbsoluteError(RegressionLoss, kind="mean_absolute_error"):
    def penalty(self, error: Symbol) -> Symbol:
        return abs(error)


class HuberLoss(RegressionLoss, kind="huber_loss"):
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
    """Multi-class cross-entropy on logits: the mean of -log softmax(logits)[label].

    A sample's weight is its entry in `row_weights` times its label's entry in `class_weights`, or 0 for
    `ignore_label`. The mean divides by the sum of those weights.

    Args:
        logits: (..., classes).
        labels: Class ids of shape (...), or probability distributions of shape (..., classes).
        ignore_label: A class id, such as padding, whose samples are left out.
        class_weights: (classes,).
        row_weights: Sample weights, in the shape of the logits' first axis, or first few axes before the classes.
        smoothing: Label smoothing: the fraction of each label that is spread evenly over all classes.

    Returns:
        A scalar, which is 0 if all weights are 0.

    Example:
        >>> logits, labels = np.array([[2.0, 0.0], [0.0, 0.0]]), np.array([0, 1])
        >>> fei.evaluate(sym.softmax_cross_entropy)(logits, labels).round(3).item()
        0.41
    """
    names, weights = _given_weights(class_weights=class_weights, row_weights=row_weights)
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
    """Binary cross-entropy on logits: the mean of -y log p - (1 - y) log(1 - p), with p = sigmoid(logit).

    Args:
        logits: Any shape, such as (batch,), or (batch, classes) for multi-label classification.
        labels: y, from 0 to 1, in the shape of the logits.
        row_weights: Sample weights, as in `mean_squared_error`.
        positive_weight: A factor for the first term: one number, or (classes,). It does not change the divisor.

    Returns:
        A scalar: the mean over all elements.

    Example:
        >>> fei.evaluate(sym.sigmoid_cross_entropy)(np.array([2.0, 0.0]), np.array([1.0, 0.0])).round(3).item()
        0.41
    """
    names, weights = _given_weights(row_weights=row_weights, positive_weight=positive_weight)
    return SigmoidCrossEntropy(names)(logits, labels, *weights, name=name)


@function
def kl_divergence(
    logits: Operand, target: Operand, *, row_weights: Operand | None = None, name: str | None = None
) -> Symbol:
    """Kullback-Leibler divergence: the mean over samples of sum(target * (log target - log softmax(logits))).

    Args:
        logits: (..., classes). Log-probabilities are valid logits.
        target: Probabilities of shape (..., classes), which may be 0.
        row_weights: Sample weights, as in `softmax_cross_entropy`.

    Returns:
        A scalar.

    Example:
        >>> fei.evaluate(sym.kl_divergence)(np.zeros((1, 2)), np.array([[1.0, 0.0]])).round(3).item()
        0.693
    """
    names, weights = _given_weights(row_weights=row_weights)
    return KLDivergence(names)(logits, target, *weights, name=name)


@function
def mean_squared_error(
    prediction: Operand, target: Operand, *, row_weights: Operand | None = None, name: str | None = None
) -> Symbol:
    """The mean of (prediction - target)² over all elements.

    Args:
        prediction: Any shape.
        target: The same shape, apart from trailing axes of size 1. It is never broadcast.
        row_weights: Sample weights, in the shape of the prediction's first axis or first few axes. The mean divides by
            their sum. A sample of weight 0 is left out, even if its target is NaN.

    Returns:
        A scalar, which is 0 if all weights are 0.

    Example:
        >>> fei.evaluate(sym.mean_squared_error)(np.array([1.0, 3.0]), np.zeros(2)).item()
        5.0
    """
    names, weights = _given_weights(row_weights=row_weights)
    return MeanSquaredError(names)(prediction, target, *weights, name=name)


@function
def mean_absolute_error(
    prediction: Operand, target: Operand, *, row_weights: Operand | None = None, name: str | None = None
) -> Symbol:
    """The mean of |prediction - target| over all elements.

    Args:
        prediction: Any shape.
        target: The same shape, apart from trailing axes of size 1. It is never broadcast.
        row_weights: Sample weights, as in `mean_squared_error`.

    Returns:
        A scalar.

    Example:
        >>> fei.evaluate(sym.mean_absolute_error)(np.array([1.0, 3.0]), np.zeros(2)).item()
        2.0
    """
    names, weights = _given_weights(row_weights=row_weights)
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
    """The Huber loss: the mean of error² / 2 where |error| <= delta, and delta * (|error| - delta / 2) elsewhere.

    Args:
        prediction: Any shape.
        target: The same shape, apart from trailing axes of size 1. It is never broadcast.
        delta: The error at which the penalty changes from quadratic to linear. It must be positive.
        row_weights: Sample weights, as in `mean_squared_error`.

    Returns:
        A scalar.

    Example:
        >>> fei.evaluate(sym.huber_loss)(np.array([1.0, 3.0]), np.zeros(2)).item()
        1.5
    """
    require(check_number(delta, "delta") > 0, f"delta must be above 0, not {delta}.")
    names, weights = _given_weights(row_weights=row_weights)
    return HuberLoss(names, float(delta))(prediction, target, *weights, name=name)
