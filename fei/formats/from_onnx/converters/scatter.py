"""Scatters. Each is reduced to updating rows of a matrix."""

from fei.errors import BadArgument, ShapeError
from fei.formats.from_onnx.converters.arithmetic import cast_back
from fei.formats.from_onnx.converters.gather import coordinate_count, merged_ids, require_within, wrapped_ids
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.types import agree, one_axis
from fei.ops.base.reshape import along, filled_like, reshape
from fei.ops.base.size import length, lengths, product
from fei.ops.math.logic import where
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take_along_axis
from fei.ops.tensor.segments import CombineRows


def _write(node: NodeDef, x: Symbol, axes: int, ids: Symbol, updates: Symbol) -> Symbol:
    """Scatter `updates` into x. `ids` index the first `axes` axes of x, flattened."""
    reduction, shape = node.get("reduction", "none"), lengths(x)
    if reduction not in ("none", "add", "mul", "max", "min", "mean"):
        raise BadArgument(f"there is no reduction {reduction!r}")
    if not agree(updates.shape, wanted := (*ids.shape, *x.shape[axes:])):
        raise ShapeError(f"its updates need the shape {wanted}")
    if 0 in updates.shape:
        return x
    count, width = product(lengths(ids)), product(shape[axes:])
    rows = reshape(x, [product(shape[:axes]), width])
    ids, updates = reshape(ids, [count]), reshape(updates, [count, width])
    if reduction in ("none", "add"):
        rows = rows.at[ids].add(updates) if reduction == "add" else rows.at[ids].set(updates)
    elif reduction == "mean":
        total, counts = rows.at[ids].add(updates), filled_like(rows, 1).at[ids].add(1)
        rows = total / counts if x.dtype.kind == "f" else total // counts
    else:
        rows = CombineRows(reduction)(rows, ids, updates)
    return cast_back(reshape(rows, shape), x)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: NodeDef, x: Symbol, indices: Symbol, updates: Symbol) -> Symbol:
    axis, ids = one_axis(node.get("axis", 0), x.ndim), lift(0)
    require_within(x, indices, axis)
    for i, size in enumerate(lengths(x)):
        places = wrapped_ids(indices, size) if i == axis else along(Iota()(length(indices, i)), i, x.ndim)
        ids = ids * size + places
    return _write(node, x, x.ndim, ids, updates)


@converts("ScatterND")
def _scatter_nd(node: NodeDef, x: Symbol, indices: Symbol, updates: Symbol) -> Symbol:
    axes = coordinate_count(x, indices)
    return _write(node, x, axes, merged_ids(indices, lengths(x)[:axes]), updates)


@converts("TensorScatter")
def _update_cache(node: NodeDef, cache: Symbol, update: Symbol, starts: Symbol | None = None) -> Symbol:
    axis = one_axis(node.get("axis", -2), cache.ndim)
    size = length(cache, axis)
    sources = reshape(Iota()(size), [size if i == axis else 1 for i in range(cache.ndim)])
    if starts is not None:
        sources = sources - along(starts, 0, cache.ndim)
    if node.get("mode") == "circular":
        sources = sources % size
    written = (sources >= 0) & (sources < length(update, axis))
    return cast_back(where(written, take_along_axis(update, where(written, sources, 0), axis), cache), cache)
