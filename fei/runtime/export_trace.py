"""Traces a binding for export, where lengths may stay unknown."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from fei.graph.core import Symbol
from fei.graph.shape_inference import trace
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.tracer import Keep
from fei.graph.types import PartialShape, TensorType, static_shape
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]


def record(
    binding: Binding,
    symbols: Iterable[Symbol],
    shapes: Mapping[str, PartialShape],
    keep: Keep,
    train: bool = False,
    batch_axes: Mapping[str, int] | None = None,
) -> StepBuilder:
    """As `Binding.record`, with no checks on values, since a file has no way to raise them.

    Unknown lengths at `batch_axes` are named N. By default that is axis 0 of the first input.
    """
    step = binding.new_step_builder(train)
    step.tracer.keep, step.tracer.checked = keep, False
    declared = {name: json.loads(binding.graph.variable(name).attrs.get("__axes__", "[]")) for name in shapes}
    batch = batch_axes or dict.fromkeys(list(shapes)[:1], 0)
    batch = {} if any("N" in names for names in declared.values()) else batch

    def supply(name: str, type: TensorType) -> Symbol:
        if name in binding.parameters:
            return step.read(binding.parameters[name].buffer, name)
        if name not in shapes:
            return step.tracer.input(name, type)
        # Two inputs share a length only where their source names it alike, since sharing lets the tracer simplify.
        known = declared[name]
        names = ["N" if axis == batch.get(name) else f"{name}_{axis}" for axis in range(len(type.shape))]
        names = [own or usual for own, usual in zip(known, names, strict=True)] if len(known) == len(names) else names
        dims = [dim if isinstance(dim, int) else SymbolicDim(axis) for dim, axis in zip(type.shape, names, strict=True)]
        return step.tracer.input(name, TensorType(tuple(dims), type.dtype))

    types = {name: each.buffer.type for name, each in binding.parameters.items()}
    sizes = {**shapes, **{name: static_shape(each.shape) for name, each in types.items()}}
    dtypes = {name: each.dtype for name, each in types.items()}
    step.traced = trace(binding.graph, symbols, step.tracer, sizes, dtypes=dtypes, supply=supply)
    return step
