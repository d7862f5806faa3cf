"""Traces a binding for export, with symbolic dimensions."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from fei.graph.core import Symbol
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.tracer import Keep
from fei.graph.types import PartialShape, TensorType
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]


def trace_for_export(
    binding: Binding,
    symbols: Iterable[Symbol],
    shapes: Mapping[str, PartialShape],
    keep: Keep,
    train: bool = False,
    batch_axes: Mapping[str, int] | None = None,
) -> StepBuilder:
    """Start a step with symbolic input dimensions, and with no run-time checks, which a file cannot raise.

    The dimensions at `batch_axes` are named N. By default that is axis 0 of the first input.
    """
    step = binding.new_step_builder(train)
    step.tracer.keep, step.tracer.checked = keep, False
    variables = {name: binding.graph.variable(name) for name in shapes if name in binding.graph.variables}
    declared = {name: json.loads(variable.attrs.get("__axes__", "[]")) for name, variable in variables.items()}
    batch = batch_axes or dict.fromkeys(list(shapes)[:1], 0)
    batch = {} if any("N" in names for names in declared.values()) else batch

    def make_input(name: str, type: TensorType) -> Symbol:
        if name not in shapes:
            return step.tracer.input(name, type)
        # Two inputs share a dimension only if their file names it alike, since sharing lets the tracer simplify.
        known = declared.get(name, [])
        names = ["N" if axis == batch.get(name) else f"{name}_{axis}" for axis in range(len(type.shape))]
        names = [own or usual for own, usual in zip(known, names, strict=True)] if len(known) == len(names) else names
        dims = [dim if isinstance(dim, int) else SymbolicDim(axis) for dim, axis in zip(type.shape, names, strict=True)]
        return step.tracer.input(name, TensorType(tuple(dims), type.dtype))

    binding.trace(step, symbols, shapes, {}, make_input)
    return step
