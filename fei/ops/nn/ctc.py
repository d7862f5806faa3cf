"""Connectionist temporal classification (CTC): the loss, by the forward algorithm, and greedy decoding."""

import math
from collections.abc import Sequence
from typing import Any

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.symbolic_dim import exceeds
from fei.graph.tracer import tracer
from fei.graph.types import INT64, agree
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import length
from fei.ops.control.scan import scan
from fei.ops.math.arithmetic import maximum
from fei.ops.math.exponential import exp, log
from fei.ops.math.logic import where
from fei.ops.nn.activation import log_softmax
from fei.ops.nn.losses import Loss, strip_trailing_ones
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import as_integers, is_integer_in, take_along_axis
from fei.ops.tensor.manipulation import swapaxes
from fei.ops.tensor.padding import pad
from fei.ops.tensor.sorting import argmax, compact

# Stands in for log(0), because -inf would make the gradients NaN.
_LOG_ZERO = -1e30
_LENGTHS = Slot("lengths", Role.INDEX)


def _checked_blank(logits: Symbol, blank: int) -> int | Symbol:
    """The blank's class. It also checks the shape of the logits."""
    if logits.ndim != 3 or 0 in logits.shape:
        raise ShapeError("the logits need the shape (batch, time, classes)")
    if exceeds(max(blank + 1, -blank), logits.shape[2]):
        raise ShapeError(f"blank is {blank}, but the logits have {logits.shape[2]} classes")
    return blank + length(logits, 2) if blank < 0 else blank


def _checked_lengths(counts: Symbol, padded: Symbol, name: str, owner: str) -> Symbol:
    """The used part of each row of `padded`, as a column of integers."""
    if not agree(strip_trailing_ones(counts.shape), strip_trailing_ones(padded.shape[:1])):
        raise ShapeError(f"{name} needs the shape {padded.shape[:1]}, with one number for each row")
    counts = reshape(counts, [length(padded, 0), 1])
    is_valid = is_integer_in(counts, 0, length(padded, 1) + 1)
    message = f"{name} holds {{}}, which is not a whole number from 0 to the {padded.shape[1]} {owner}"
    tracer().check(~is_valid, counts, message)
    return where(is_valid, as_integers(counts), 0)


def _shifted(x: Symbol, fill: float) -> Symbol:
    """Each row moved one place to the right."""
    return pad(x[:, :-1], [(0, 0), (1, 0)], constant_values=fill)


def _logaddexp(a: Symbol, b: Symbol) -> Symbol:
    shift = stop_gradient(maximum(a, b))
    return shift + log(exp(a - shift) + exp(b - shift))


def row_losses(logits: Symbol, labels: Symbol, lengths: Symbol, label_lengths: Symbol, blank: int) -> Symbol:
    """The negative log-likelihood of each row, inside a rule."""
    blank_id = _checked_blank(logits, blank)
    if labels.ndim != 2 or not agree(labels.shape[:1], logits.shape[:1]):
        raise ShapeError("the labels need the shape (batch, longest label)")
    lengths = _checked_lengths(lengths, logits, "lengths", "steps of the logits")
    label_lengths = _checked_lengths(label_lengths, labels, "label_lengths", "columns of the labels")

    labels = pad(labels, [(0, 0), (0, 1)])  # a column for the blank after the last label
    is_used = Iota()(length(labels, 1)) < label_lengths
    ids, is_class = as_integers(labels), is_integer_in(labels, 0, length(logits, 2))
    message = f"the label {{}} is not a class id: the logits have the classes 0 to {logits.shape[2] - 1}"
    tracer().check(is_used & ~is_class, labels, message)
    tracer().check(is_used & (ids == blank_id), labels, "the label {} is the blank, which a label cannot contain")
    ids = where(is_used & is_class, ids, 0)
    repeats = is_used & (ids == _shifted(ids, -1))
    needed = label_lengths + cast(repeats, INT64).sum(1, keepdims=True)
    message = "a label needs {} steps, with a blank between equal neighbours, which is more than its row's length"
    tracer().check(needed > lengths, needed, message)

    # After a row's end, a blank is certain, which leaves its likelihood as it is.
    is_live = (Iota()(length(logits, 1)) < lengths)[..., None]
    scores = log_softmax(where(is_live, logits, 0))
    scores = where(scores < _LOG_ZERO, _LOG_ZERO, scores)
    blank_scores = where(is_live, scores[..., blank, None], 0)
    label_scores = where(is_live & is_used[:, None], take_along_axis(scores, ids[:, None]), _LOG_ZERO)
    likelihood = _forward(swapaxes(blank_scores, 0, 1), swapaxes(label_scores, 0, 1), repeats, label_lengths)
    return where(likelihood < _LOG_ZERO / 2, math.inf, -likelihood)


def _forward(blank_scores: Symbol, label_scores: Symbol, repeats: Symbol, label_lengths: Symbol) -> Symbol:
    """The forward algorithm in log space, on scores of the shape (time, batch, positions).

    At position i, `on_blank` sums the alignments that have emitted i labels and end in a blank, and `on_label` those
    that end in label i.
    """

    def ready(on_blank: Symbol, on_label: Symbol) -> Symbol:
        """All the alignments that have emitted i labels."""
        return _logaddexp(on_blank, _shifted(on_label, _LOG_ZERO))

    def step(carry: tuple[Symbol, Symbol], scores: tuple[Symbol, Symbol]) -> tuple[tuple[Symbol, Symbol], Symbol]:
        (on_blank, on_label), either = carry, ready(*carry)
        # A label that repeats the one before can only follow a blank.
        on_blank, on_label = either + scores[0], _logaddexp(on_label, where(repeats, on_blank, either)) + scores[1]
        # Taking out the maximum keeps the sums small, and so precise in float32 at any length.
        peak = stop_gradient(maximum(on_blank, on_label)).max(1, keepdims=True)
        return (on_blank - peak, on_label - peak), peak

    nothing = broadcast_to(cast(_LOG_ZERO, blank_scores.dtype), [length(repeats, 0), length(repeats, 1)])
    start = where(Iota()(length(repeats, 1)) == 0, 0, nothing)
    last, peaks = scan(step, (start, nothing), (blank_scores, label_scores))
    total: Symbol = take_along_axis(ready(*last), label_lengths) + peaks.sum(0)
    return total[:, 0]


class CTCLoss(Loss, kind="ctc_loss"):
    blank: int = 0
    operands, promoted = "float", slice(1)
    slots = (None, Slot("labels", Role.INDEX), _LENGTHS, Slot("label_lengths", Role.INDEX))

    def infer_inputs(self, logits: Symbol | None, *_: Symbol | None) -> list[Sequence[Any] | None]:
        return [] if logits is None else [None, (*logits.shape[:1], None), logits.shape[:1], logits.shape[:1]]

    def expand(self, logits: Symbol, labels: Symbol, lengths: Symbol, label_lengths: Symbol) -> tuple[Symbol, Symbol]:
        mean = row_losses(logits, labels, lengths, label_lengths, self.blank).mean()
        return mean, cast(length(logits, 0), logits.dtype)


class CTCGreedyDecode(Op, kind="ctc_greedy_decode"):
    blank: int = 0
    operands, promoted = "float", slice(1)
    slots = (None, _LENGTHS)

    def accepts(self, count: int) -> bool:
        return count in (1, 2)

    def infer_inputs(self, logits: Symbol | None, *_: Symbol | None) -> list[Sequence[Any] | None]:
        return [] if logits is None else [None, logits.shape[:1]]

    def expand(self, logits: Symbol, lengths: Symbol | None = None) -> Symbol:
        blank, best = _checked_blank(logits, self.blank), argmax(stop_gradient(logits), 2)
        keep = (best != blank) & (best != _shifted(best, -1))
        if lengths is not None:
            keep &= Iota()(length(logits, 1)) < _checked_lengths(lengths, logits, "lengths", "steps of the logits")
        return compact(best, keep, length(logits, 1))


@function
def ctc_loss(
    logits: Operand,
    labels: Operand,
    lengths: Operand,
    label_lengths: Operand,
    *,
    blank: int = 0,
    name: str | None = None,
) -> Symbol:
    """The CTC loss: the mean over rows of -log P(label), where P sums over all alignments of the label with the steps.

    A row's loss is not divided by its label's length. Whatever lies beyond a length is ignored. A label needs a step
    for each class in it, and one more between equal neighbours: fewer is an error.

    Args:
        logits: (batch, time, classes), with the blank among the classes. Log-probabilities are valid logits.
        labels: (batch, longest label) of class ids other than the blank.
        lengths: (batch,): how many steps of the logits each row uses.
        label_lengths: (batch,): how many ids each label has, which may be 0.
        blank: The blank's class. A negative one counts from the end.

    Returns:
        A scalar.

    Example:
        >>> loss = fei.evaluate(lambda logits: sym.ctc_loss(logits, [[1]], [2], [1]))(np.zeros((1, 2, 2)))
        >>> np.exp(-loss).round(3).item()  # three of the four alignments read as 1
        0.75
    """
    return CTCLoss(check_int(blank, "blank"))(logits, labels, lengths, label_lengths, name=name)


@function
def ctc_greedy_decode(
    logits: Operand, lengths: Operand | None = None, *, blank: int = 0, name: str | None = None
) -> Symbol:
    """Best-path decoding for `ctc_loss`: take each step's likeliest class, merge repeats, and then drop the blanks.

    Args:
        logits: (batch, time, classes).
        lengths: (batch,): how many steps each row uses. The default is all.
        blank: The blank's class. A negative one counts from the end.

    Returns:
        (batch, time) of class ids, padded with -1.

    Example:
        >>> fei.evaluate(sym.ctc_greedy_decode)(np.eye(3)[[[2, 2, 0, 2, 1]]])
        array([[ 2,  2,  1, -1, -1]])
    """
    return CTCGreedyDecode(check_int(blank, "blank"))(logits, *([] if lengths is None else [lengths]), name=name)
