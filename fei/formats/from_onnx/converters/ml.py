"""The operators of `ai.onnx.ml` that skl2onnx writes a classifier with."""

import math
from dataclasses import replace

import numpy as np

from fei.formats.from_onnx.converters.passthrough import run_call
from fei.formats.from_onnx.converters.registry import Call, converts
from fei.graph.core import Symbol
from fei.graph.types import FLOAT32
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.tensor.gather_scatter import take


@converts("ai.onnx.ml.ZipMap")
def _zip_map(call: Call, scores: Symbol) -> Symbol:
    """The scores stay a matrix, with a column for each class."""
    return scores


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def _extract(call: Call, x: Symbol, indices: Symbol) -> Symbol:
    return take(reshape(x, (1, -1)) if x.ndim == 1 else x, reshape(indices, -1), -1)


@converts("ai.onnx.ml.Scaler")
def _scale(call: Call, x: Symbol) -> Symbol:
    return (cast(x, FLOAT32) - np.float32(call.get("offset", 0))) * np.float32(call.get("scale", 1))


@converts("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.SVMClassifier", "ai.onnx.ml.TreeEnsembleClassifier")
def _classify(call: Call, x: Symbol) -> tuple[Symbol, ...]:
    """The runtime computes these. Labels of text become the classes' positions."""
    key = "classlabels_int64s" if "Tree" in call.op_type else "classlabels_ints"
    attributes = dict(call.attributes)
    if words := attributes.pop("classlabels_strings", None):
        attributes[key] = list(range(len(words)))
    columns = len(attributes[key])
    if call.get("vectors_per_class") and not call.get("prob_a") and columns > 2:
        columns = math.comb(columns, 2)  # a support vector machine's margins are for pairs of classes
    rows = x.shape[0] if x.ndim > 1 else 1
    return run_call(replace(call, attributes=attributes, outputs=2), [x], [(rows,), (rows, columns)])


@converts("ai.onnx.ml.TreeEnsembleRegressor", "ai.onnx.ml.LinearRegressor", "ai.onnx.ml.SVMRegressor")
def _regress(call: Call, x: Symbol) -> tuple[Symbol, ...]:
    return run_call(call, [x], [(x.shape[0] if x.ndim > 1 else 1, call.get("n_targets") or call.get("targets", 1))])
