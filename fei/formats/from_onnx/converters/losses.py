"""The classification losses. The class axis is axis 1."""

from fei.formats.from_onnx.converters.activations import precise_log_softmax
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import INT64
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import filled_like, reshape
from fei.ops.base.size import lengths
from fei.ops.math.logic import where
from fei.ops.tensor.gather_scatter import take, take_along_axis
from fei.ops.tensor.manipulation import expand_dims


@converts("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(node: NodeDef, x: Symbol, target: Symbol, class_weights: Symbol | None = None) -> Symbol:
    target, ignored = cast(target, INT64), node.get("ignore_index")
    ids = target if ignored is None else where(target == ignored, 0, target)
    losses = -reshape(take_along_axis(x, expand_dims(ids, 1), 1), lengths(ids))
    weights = filled_like(losses, 1) if class_weights is None else take(class_weights, ids, 0)
    losses *= weights
    if ignored is not None:
        losses, weights = (where(target == ignored, 0, y) for y in (losses, weights))
    if (reduction := node.get("reduction", "mean")) == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / weights.sum()


@converts("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(
    node: NodeDef, scores: Symbol, target: Symbol, class_weights: Symbol | None = None
) -> tuple[Symbol, Symbol]:
    logs = precise_log_softmax(scores, 1)
    return _negative_log_likelihood(node, logs, target, class_weights), logs
