"""The summed losses behind MXNet's loss heads. Each has the gradient that its loss head backpropagates.

`loss_heads.py` builds the prediction, and the mean loss that these converters rescale.
"""

from typing import Literal

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_mxnet.converters.layers import batch_flatten, integer_ids
from fei.formats.from_mxnet.converters.registry import converts
from fei.graph.core import Role, Slot, Symbol
from fei.graph.types import agree
from fei.ops.base.size import length, lengths, product
from fei.ops.nn.ctc import row_losses
from fei.ops.tensor.creation import Iota

Normalization = Literal["null", "batch", "valid"]
_LABEL = Slot("label", Role.INDEX)


@converts("SoftmaxOutput Softmax")
def softmax_total(
    logits: Symbol,
    label: Symbol,
    mean: Symbol,
    count: Symbol,
    uniform_mean: Symbol | None = None,
    *,
    grad_scale: float = 1,
    ignore_label: int = -1,
    use_ignore: bool = False,
    multi_output: bool = False,
    preserve_shape: bool = False,
    normalization: Normalization = "null",
    smooth_alpha: float = 0,
    out_grad: Literal[False] = False,
) -> Symbol:
    """The class axis is last. `uniform_mean` is the cross entropy against uniform labels, for smoothing."""
    if agree(label.shape, logits.shape):  # distributions are neither smoothed nor normalized
        return mean * count * grad_scale
    if uniform_mean is not None:
        # MXNet moves smooth_alpha onto the other classes only.
        classes = length(logits, -1)
        mean += (uniform_mean - mean) * (smooth_alpha * classes / (classes - 1))
    if normalization == "valid":
        divisor: int | Symbol = sym.maximum(sym.cast(label != ignore_label, "int64").sum(), 1)
    elif normalization == "batch":
        divisor = product(lengths(logits)[:-1])
    else:
        divisor = product(lengths(logits)[1:-1]) if multi_output else 1
    return mean * count * grad_scale / divisor


@converts(
    "_position_labels", slots=(None, _LABEL), shapes=lambda _, x, label: [x.shape[:-1] if label is None else None]
)
def position_labels(logits: Symbol, label: Symbol) -> Symbol:
    """With `multi_output`, class ids may be flat or have an axis of 1, and distributions have the classes second."""
    if label.ndim == logits.ndim and label.shape[1] == logits.shape[-1]:
        return sym.moveaxis(label, 1, -1)
    return sym.reshape(label, lengths(logits)[:-1])


@converts("_softmax_like")
def softmax_like(rows: Symbol, like: Symbol) -> Symbol:
    return sym.reshape(sym.softmax(rows), lengths(like))


@converts("MAERegressionOutput LogisticRegressionOutput")
def regression_total(x: Symbol, mean: Symbol, *, grad_scale: float = 1) -> Symbol:
    return mean * length(x, 0) * grad_scale


@converts("LinearRegressionOutput")
def squares_total(x: Symbol, mean: Symbol, *, grad_scale: float = 1) -> Symbol:
    return regression_total(x, mean, grad_scale=grad_scale / 2)


@converts("SVMOutput", slots=(None, _LABEL), shapes=lambda _, x, label: [x.shape[:1] if label is None else None])
def hinge_total(
    x: Symbol, label: Symbol, *, margin: float = 1, regularization_coefficient: float = 1, use_linear: bool = False
) -> Symbol:
    x = batch_flatten(x)
    is_label = sym.reshape(integer_ids(label), (length(x, 0), 1)) == Iota()(length(x, 1))
    shortfall = sym.relu(margin - sym.where(is_label, x, -x))
    return (shortfall if use_linear else shortfall * shortfall).sum() * regularization_coefficient


@converts("MakeLoss make_loss")
def plain_total(
    x: Symbol, *, grad_scale: float = 1, valid_thresh: float = 0, normalization: Normalization = "null"
) -> Symbol:
    if normalization == "valid":
        return x.sum() * grad_scale / sym.maximum(sym.cast(x > valid_thresh, "int64").sum(), 1)
    return x.sum() * grad_scale / (length(x, 0) if normalization == "batch" else 1)


@converts("softmax_cross_entropy", slots=(None, _LABEL), shapes=lambda _, x, label: [x.shape[:1]])
def softmax_cross_entropy(x: Symbol, label: Symbol) -> Symbol:
    """An ordinary operator, not a loss head."""
    return sym.reshape(sym.softmax_cross_entropy(x, label) * length(x, 0), 1)


@converts(
    "CTCLoss ctc_loss _contrib_CTCLoss _contrib_ctc_loss",
    slots=lambda attrs: (None, *[_LABEL] * (1 + attrs.use_data_lengths + attrs.use_label_lengths)),
)
def ctc_loss(
    x: Symbol,
    label: Symbol,
    *counts: Symbol,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: Literal["first", "last"] = "first",
) -> Symbol:
    """An ordinary operator, which gives each row's loss. Without its length, a label ends at its first padding."""
    if x.ndim != 3 or label.ndim != 2:
        raise ShapeError("it needs scores of the shape (time, batch, classes), and labels of (batch, longest label)")
    blank = 0 if blank_label == "first" else -1  # which is also the padding
    steps = counts[0] if use_data_lengths else sym.full([length(x, 1)], length(x, 0))
    before_padding = sym.cumsum(sym.cast(label == blank, "int64"), 1) == 0
    label_lengths = counts[-1] if use_label_lengths else sym.cast(before_padding, "int64").sum(1)
    return row_losses(sym.swapaxes(x, 0, 1), label, steps, label_lengths, blank)
