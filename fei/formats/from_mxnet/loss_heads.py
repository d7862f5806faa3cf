"""Splits a loss head, such as `SoftmaxOutput`, into a prediction and a loss.

Both use fei's own operators where possible, since metrics recognize those.
"""

from collections.abc import Callable

from fei import sym
from fei.formats.from_mxnet.node import MXNetOp
from fei.graph.core import Symbol

_SOFTMAX = ("SoftmaxOutput", "Softmax")
_MEANS: dict[str, Callable[[Symbol, Symbol], Symbol]] = {
    "LinearRegressionOutput": sym.mean_squared_error,
    "MAERegressionOutput": sym.mean_absolute_error,
    "LogisticRegressionOutput": sym.sigmoid_cross_entropy,
}
# The number of inputs of each loss head. The second input is the label.
LOSS_HEAD_INPUTS = {**dict.fromkeys([*_SOFTMAX, *_MEANS, "SVMOutput"], 2), "MakeLoss": 1, "make_loss": 1}

_KEEP_RANK = """BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm LayerNorm InstanceNorm GroupNorm LeakyReLU
Pooling Pooling_v1 Concat concat SwapAxis transpose slice slice_axis slice_like Pad FullyConnected UpSampling Crop
_contrib_BilinearResize2D _contrib_AdaptiveAvgPooling2D"""


def split_loss_head(op: MXNetOp, inputs: list[Symbol], name: str) -> tuple[Symbol, Symbol]:
    """Returns the prediction, named `name`, and the summed loss whose gradient equals MXNet's."""
    if op.op in _SOFTMAX:
        return _split_softmax(op, inputs[0], inputs[1], name)
    x = inputs[0]
    prediction = (sym.sigmoid if op.op == "LogisticRegressionOutput" else sym.identity)(x, name=name)
    return prediction, op(x, _MEANS[op.op](x, inputs[1])) if op.op in _MEANS else op(*inputs)


def _split_softmax(op: MXNetOp, x: Symbol, label: Symbol, name: str) -> tuple[Symbol, Symbol]:
    attrs, rank = op.values, _rank(x)
    if attrs.multi_output:
        prediction = sym.softmax(x, 1, name=name)
        logits = sym.moveaxis(x, 1, -1) if rank is None else sym.transpose(x, (0, *range(2, rank), 1))
        label = MXNetOp("_position_labels")(logits, label)
    elif attrs.preserve_shape or rank == 2:
        prediction, logits = sym.softmax(x, name=name), x
    else:
        logits = MXNetOp("Flatten")(x)
        prediction = MXNetOp("_softmax_like")(logits, x, name=name)
    ignored = attrs.ignore_label if attrs.use_ignore else None
    parts = [*sym.softmax_cross_entropy(logits, label, ignore_label=ignored).node.outputs]
    if attrs.smooth_alpha and not attrs.multi_output:
        parts.append(sym.softmax_cross_entropy(logits, label, ignore_label=ignored, smoothing=1))
    return prediction, op(logits, label, *parts)


def _rank(x: Symbol) -> int | None:
    """The rank of x, if the preceding layers determine it without any shapes."""
    while isinstance(op := x.node.op, MXNetOp) and x.node.inputs:
        attrs = op.values
        if op.op in ("Flatten", "flatten") or getattr(attrs, "flatten", False):
            return 2
        if hasattr(attrs, "num_filter") and hasattr(attrs, "kernel"):
            return len(attrs.kernel) + 2
        if op.op in ("Reshape", "reshape") and attrs.shape and not {-2, -4} & set(attrs.shape):
            return len(attrs.shape)
        if op.op.endswith("stack") or not (op.converter.same_shapes or op.op in _KEEP_RANK.split()):
            break
        x = x.node.inputs[0]
    return None
