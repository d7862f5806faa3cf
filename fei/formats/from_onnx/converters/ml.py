"""The `ai.onnx.ml` operators that skl2onnx uses."""

import math
from dataclasses import replace

import numpy as np

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.passthrough import pass_through
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import FLOAT32, agree
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.tensor.gather_scatter import take


@converts("ai.onnx.ml.ZipMap")
def _zip_map(node: NodeDef, scores: Symbol) -> Symbol:
    """The scores stay a matrix, with a column for each class."""
    return scores


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def _extract(node: NodeDef, x: Symbol, indices: Symbol) -> Symbol:
    return take(reshape(x, (1, -1)) if x.ndim == 1 else x, reshape(indices, -1), -1)


@converts("ai.onnx.ml.Scaler")
def _scale(node: NodeDef, x: Symbol) -> Symbol:
    offset, scale = np.array(node.get("offset", 0), FLOAT32), np.array(node.get("scale", 1), FLOAT32)
    if not all(values.size == 1 or agree(values.shape, x.shape[-1:]) for values in (offset, scale)):
        raise ShapeError("its offset and scale must each hold one value, or one for each element of the last axis")
    return (cast(x, FLOAT32) - offset.squeeze()) * scale.squeeze()


@converts("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.SVMClassifier", "ai.onnx.ml.TreeEnsembleClassifier")
def _classify(node: NodeDef, x: Symbol) -> tuple[Symbol, ...]:
    """Runs as a pass-through node. String labels become class indices."""
    key = "classlabels_int64s" if "Tree" in node.op_type else "classlabels_ints"
    attributes = dict(node.attributes)
    if words := attributes.pop("classlabels_strings", None):
        attributes[key] = list(range(len(words)))
    columns = len(attributes[key])
    if node.get("vectors_per_class") and not node.get("prob_a") and columns > 2:
        columns = math.comb(columns, 2)  # a support vector machine's margins are for pairs of classes
    rows = x.shape[0] if x.ndim > 1 else 1
    return pass_through(replace(node, attributes=attributes, outputs=["", ""]), [x], [(rows,), (rows, columns)])


@converts("ai.onnx.ml.TreeEnsembleRegressor", "ai.onnx.ml.LinearRegressor", "ai.onnx.ml.SVMRegressor")
def _regress(node: NodeDef, x: Symbol) -> tuple[Symbol, ...]:
    return pass_through(node, [x], [(x.shape[0] if x.ndim > 1 else 1, node.get("n_targets") or node.get("targets", 1))])
