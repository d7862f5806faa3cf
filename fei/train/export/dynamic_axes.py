"""Chooses which axes of an export's inputs are dynamic."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from fei.errors import BadArgument, FeiError, suggest
from fei.formats.from_onnx.node import signature_of
from fei.formats.from_onnx.signature import Signature
from fei.graph.core import Symbol
from fei.graph.naming import user_line
from fei.graph.tracer import keep_typed
from fei.graph.types import PartialShape, Shape, as_shape
from fei.runtime.binding import Binding
from fei.runtime.export_trace import Shapes, record

T = TypeVar("T")
Place: TypeAlias = tuple[str, int]  # an input and one of its axes
Changes: TypeAlias = Mapping[Place, int | None]


def with_dynamic_axes(
    binding: Binding, symbols: Sequence[Symbol], data: Shapes | None, build: Callable[[dict[str, PartialShape]], T]
) -> T:
    """Call `build` with the inputs' shapes.

    The batch is unknown where the graph allows, and so is each axis that the model's own file has dynamic.
    The shapes in `data` stay as they are.
    """
    needed, source = binding.needed(symbols), signature_of(binding.graph.nodes)
    shapes = {name: shape for name, shape in binding.inputs.shapes.items() if name in needed}
    for name, shape in (data or {}).items():
        if name not in binding.inputs.names:
            raise BadArgument(f"{name!r} is not an input. {suggest(name, needed)}", location=user_line())
        shapes[name] = as_shape(shape, name)
    free = [name for name in shapes if name not in (data or {})]

    def outputs(changes: Changes) -> list[Shape] | None:
        try:
            step = record(binding, symbols, _changed(shapes, changes), keep_typed)
        except FeiError:
            return None
        return [step[symbol].shape for symbol in symbols]

    # An unknown length agrees with anything, so only real ones show a length that is built in.
    rows, batch = _batch(shapes, source)
    batch = [(name, axis) for name, axis in batch if name in free]
    shapes = _changed(shapes, dict.fromkeys(batch, rows))
    is_batched = False
    if rows is not None and batch and not source.open_inputs:
        own, *others = (outputs(dict.fromkeys(batch, rows + more)) for more in range(3))
        is_batched = all(other is not None and _keeps_rows(own or other, other, rows, source) for other in others)
    unknown_batch: dict[Place, None] = dict.fromkeys(batch if is_batched else ())
    opened: dict[Place, None] = {}
    for group in _pinned_axes({name: shapes[name] for name in free}, source, unknown_batch):
        probes = ({place: max(int(size * factor), 1) for place, size in group.items()} for factor in (2, 0.5))
        if not group.keys() <= opened.keys() and any(x != group and outputs(x) is not None for x in probes):
            opened |= dict.fromkeys(group)

    for changes in [opened | unknown_batch, *([opened, unknown_batch] if opened and unknown_batch else [])]:
        with contextlib.suppress(FeiError):
            if changes:
                return build(_changed(shapes, changes))
    try:
        return build(shapes)
    except FeiError as error:
        if any(None in shape for shape in shapes.values()):
            error.message += "\nIf that is because a length is dynamic, give the export fixed shapes in `data`."
        raise


def _changed(shapes: Mapping[str, PartialShape], changes: Changes) -> dict[str, PartialShape]:
    return {name: tuple(changes.get((name, i), size) for i, size in enumerate(shape)) for name, shape in shapes.items()}


def _batch(shapes: Mapping[str, PartialShape], source: Signature) -> tuple[int | None, list[Place]]:
    """The batch size, and where it is. For one that the module leaves open, a file's fixed size counts."""
    places = [
        (name, axis)
        for name, shape in shapes.items()
        if (axis := source.batch_axes.get(name, 0)) < len(shape)
        and (name in source.batch_axes or not source.batch_axes or name not in source.inputs)
    ]
    if not places:
        return None, []
    first, axis = places[0]
    rows, declared = shapes[first][axis], source.shape(first, len(shapes[first]))[axis]
    places = [(name, axis) for name, axis in places if shapes[name][axis] == rows]
    if not isinstance(declared, int):  # then a fixed length in another of the file's inputs is no batch
        places = [(name, axis) for name, axis in places if source.shape(name, len(shapes[name]))[axis] != rows]
    return declared if rows is None and isinstance(declared, int) and declared else rows, places


def _keeps_rows(own: list[Shape], other: list[Shape], rows: int, source: Signature) -> bool:
    """Whether another batch size leaves a file's outputs their ranks, and is not folded into a stored batch size."""
    pairs = [(old, new) for old, new in zip(own, other, strict=True) if source.inputs and old != new]
    return all(len(old) == len(new) and (source.batch_axes or new[0] != rows) for old, new in pairs)


def _pinned_axes(shapes: Mapping[str, PartialShape], source: Signature, batch: Changes) -> list[dict[Place, int]]:
    """The lengths that the module fixes and its file does not: all together, and then those of each name."""
    groups: dict[object, dict[Place, int]] = {}
    for name, shape in shapes.items():
        for axis, (size, declared) in enumerate(zip(shape, source.shape(name, len(shape)), strict=True)):
            if size is not None and not isinstance(declared, int) and (name, axis) not in batch:
                groups.setdefault(declared or (name, axis), {})[name, axis] = size
    together = {place: size for group in groups.values() for place, size in group.items()}
    return [together] * (len(groups) > 1) + list(groups.values())
