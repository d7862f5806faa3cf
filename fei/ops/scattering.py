"""Gather and scatter-add, which are each other's gradients: one pair for whole slices, and one for elements.

Their ids are int64 and in range, which `checked_ids` in gathering.py sees to. Only an export has negative ones.
"""

from typing import Any

import numpy as np

from fei.graph.core import Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.op import Op
from fei.graph.types import INT64, Array, TensorType
from fei.ops.base.reshape import Rearrangement
from fei.ops.base.size import dim_of, length


class GatherRows(Rearrangement):
    """The slices of x at `ids` along an axis. The axes of `ids` take that axis's place."""

    axis: int

    def infer(self, x: Symbol, ids: Symbol) -> TensorType:
        return TensorType((*x.shape[: self.axis], *ids.shape, *x.shape[self.axis + 1 :]), x.dtype)

    def evaluate(self, x: Array, ids: Array) -> Any:
        return None if ids.dtype == object else x.take(ids, self.axis)

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol) -> str:
        return onnx.node("Gather", x, ids, axis=self.axis)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, ids: Symbol) -> Symbol:
        return ScatterRows(self.axis)(head, ids, length(x, self.axis))


class ScatterRows(Op):
    """`count` slices of zeros along an axis, with each slice of `values` added to the one at its id."""

    axis: int

    def infer(self, values: Symbol, ids: Symbol, count: Symbol) -> TensorType:
        before, after = values.shape[: self.axis], values.shape[self.axis + ids.ndim :]
        return TensorType((*before, dim_of(count), *after), values.dtype)

    def emit(self, onnx: Emitter, values: Symbol, ids: Symbol, count: Symbol) -> str:
        end = self.axis + ids.ndim
        rows = onnx.node("Reshape", values, _shape_with(onnx, values, self.axis, end, onnx.count(ids)))
        column = onnx.node("Reshape", ids, [-1] + [1] * (values.ndim - end))
        places = onnx.node("Expand", column, onnx.node("Shape", rows))
        return _scatter_add(onnx, _shape_with(onnx, values, self.axis, end, count), places, rows, self.axis, values)

    def gradient(self, head: Symbol, y: Symbol, values: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        return GatherRows(self.axis)(head, ids)


class GatherElements(Rearrangement):
    """The element of x at each id along an axis. On the other axes, x and `ids` have the same lengths."""

    axis: int

    def infer(self, x: Symbol, ids: Symbol) -> TensorType:
        return TensorType(ids.shape, x.dtype)

    def evaluate(self, x: Array, ids: Array) -> Any:
        return None if ids.dtype == object else np.take_along_axis(x, ids, self.axis)

    def emit(self, onnx: Emitter, x: Symbol, ids: Symbol) -> str:
        return onnx.node("GatherElements", x, ids, axis=self.axis)

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, ids: Symbol) -> Symbol:
        return ScatterElements(self.axis)(head, ids, length(x, self.axis))


class ScatterElements(Op):
    """Zeros, `count` long on an axis, with each element of `values` added at its id."""

    axis: int

    def infer(self, values: Symbol, ids: Symbol, count: Symbol) -> TensorType:
        return TensorType((*values.shape[: self.axis], dim_of(count), *values.shape[self.axis + 1 :]), values.dtype)

    def emit(self, onnx: Emitter, values: Symbol, ids: Symbol, count: Symbol) -> str:
        shape = _shape_with(onnx, values, self.axis, self.axis + 1, count)
        return _scatter_add(onnx, shape, ids, values, self.axis, values)

    def gradient(self, head: Symbol, y: Symbol, values: Symbol, ids: Symbol, count: Symbol) -> Symbol:
        return GatherElements(self.axis)(head, ids)


class LastUse(Op):
    """For each id below `count`, its last position in the vector `ids`, or -1 if it is not there."""

    def infer(self, ids: Symbol, count: Symbol) -> TensorType:
        return TensorType((dim_of(count),), INT64)

    def evaluate(self, ids: Array, count: Array) -> Array:
        last = np.full(int(count), -1)
        np.maximum.at(last, ids, np.arange(len(ids)))
        return last

    def emit(self, onnx: Emitter, ids: Symbol, count: Symbol) -> str:
        # A scatter that overwrites may do so in any order, but the largest position is always the last.
        positions = onnx.node("Range", np.array(0), onnx.node("Size", ids), np.array(1))
        return onnx.node("ScatterElements", onnx.node("Expand", np.array(-1), [count]), ids, positions, reduction="max")


def _shape_with(onnx: Emitter, x: Symbol, start: int, end: int, count: Symbol | str | int) -> str:
    """The shape of x, with one length in place of the axes from `start` to `end`."""
    shape = onnx.lengths(x)
    return onnx.name([*shape[:start], count, *shape[end:]])


def _scatter_add(onnx: Emitter, shape: str, ids: Symbol | str, values: Symbol | str, axis: int, like: Symbol) -> str:
    # Not ScatterND, which loses updates to a repeated id when it runs on several threads.
    zeros = onnx.node("Expand", np.zeros((), like.dtype), shape)
    return onnx.node("ScatterElements", zeros, ids, values, axis=axis, reduction="add")
