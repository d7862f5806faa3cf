"""Chooses which axes of an export's inputs are dynamic."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from fei.errors import BadArgument, FeiError, suggest
from fei.formats.from_onnx.node import signature_of
from fei.formats.from_onnx.signature import Signature
from fei.graph.core import Symbol, walk
from fei.graph.naming import user_line
from fei.graph.tracer import keep_typed
from fei.graph.types import PartialShape, Shape, as_shape
from fei.ops.base.numpy_op import NumpyOp, not_portable
from fei.runtime.binding import Binding
from fei.runtime.export_trace import Shapes, trace_for_export

T = TypeVar("T")
InputAxis: TypeAlias = tuple[str, int]  # an input's name and one of its axes
Overrides: TypeAlias = Mapping[InputAxis, int | None]


def with_dynamic_axes(
    binding: Binding, symbols: Sequence[Symbol], data: Shapes | None, build: Callable[[dict[str, PartialShape]], T]
) -> T:
    """Calls `build` with the most dynamic input shapes that the graph accepts.

    The batch axis is dynamic where the graph allows, and so is each axis that is dynamic in the model's source file.
    The shapes in `data` are used as given.
    """
    for node in walk(symbols):
        if isinstance(node.op, NumpyOp):  # no choice of shapes would help
            raise not_portable(node.op, node.location)
    needed, source = binding.needed(symbols), signature_of(binding.graph.nodes)
    shapes = {name: shape for name, shape in binding.inputs.shapes.items() if name in needed}
    for name, shape in (data or {}).items():
        if name not in binding.inputs.names:
            raise BadArgument(f"{name!r} is not an input. {suggest(name, needed)}", location=user_line())
        shapes[name] = as_shape(shape, name)
    free = [name for name in shapes if name not in (data or {})]

    # A symbolic dimension unifies with any size, so only concrete sizes reveal one that is hard-coded in the graph.
    batch_size, batch = _find_batch(shapes, source)
    batch = [(name, axis) for name, axis in batch if name in free]
    shapes = _override(shapes, dict.fromkeys(batch, batch_size))

    def probe(overrides: Overrides) -> list[Shape] | None:
        try:
            step = trace_for_export(binding, symbols, _override(shapes, overrides), keep_typed)
        except FeiError:
            return None
        return [step[symbol].shape for symbol in symbols]

    unknown_batch: dict[InputAxis, None] = {}
    if batch_size is not None and batch and not source.open_inputs:
        baseline, *others = (probe(dict.fromkeys(batch, batch_size + more)) for more in range(3))
        if all(x is not None and _preserves_batch(baseline or x, x, batch_size, source) for x in others):
            unknown_batch = dict.fromkeys(batch)
    dynamic = _resizable(_pinned_axes({name: shapes[name] for name in free}, source, unknown_batch), probe)

    for overrides in [dynamic | unknown_batch, *([dynamic, unknown_batch] if dynamic and unknown_batch else [])]:
        with contextlib.suppress(FeiError):
            if overrides:
                return build(_override(shapes, overrides))
    try:
        return build(shapes)
    except FeiError as error:
        if any(None in shape for shape in shapes.values()):
            error.message += "\nIf that is because a length is dynamic, give the export fixed shapes in `data`."
        raise


def _resizable(
    groups: Sequence[Mapping[InputAxis, int]], probe: Callable[[Overrides], list[Shape] | None]
) -> dict[InputAxis, None]:
    """The axes of each group that still traces at twice or half its sizes."""
    dynamic: dict[InputAxis, None] = {}
    for group in groups:
        resized = ({axis: max(int(size * factor), 1) for axis, size in group.items()} for factor in (2, 0.5))
        if not group.keys() <= dynamic.keys() and any(x != group and probe(x) is not None for x in resized):
            dynamic |= dict.fromkeys(group)
    return dynamic


def _override(shapes: Mapping[str, PartialShape], sizes: Overrides) -> dict[str, PartialShape]:
    return {name: tuple(sizes.get((name, i), size) for i, size in enumerate(shape)) for name, shape in shapes.items()}


def _find_batch(shapes: Mapping[str, PartialShape], source: Signature) -> tuple[int | None, list[InputAxis]]:
    """Returns the batch size and the axes that hold it. If the module leaves it open, the source file's applies."""
    axes = [
        (name, axis)
        for name, shape in shapes.items()
        if (axis := source.batch_axes.get(name, 0)) < len(shape)
        and (name in source.batch_axes or not source.batch_axes or name not in source.inputs)
    ]
    if not axes:
        return None, []
    first, axis = axes[0]
    batch_size, declared = shapes[first][axis], source.shape(first, len(shapes[first]))[axis]
    axes = [(name, axis) for name, axis in axes if shapes[name][axis] == batch_size]
    if not isinstance(declared, int):  # then a fixed size in another input of the file is not the batch
        axes = [(name, axis) for name, axis in axes if source.shape(name, len(shapes[name]))[axis] != batch_size]
    return declared if batch_size is None and isinstance(declared, int) and declared else batch_size, axes


def _preserves_batch(baseline: list[Shape], other: list[Shape], batch_size: int, source: Signature) -> bool:
    """Whether another batch size keeps the outputs' ranks, and is not reshaped to a hard-coded one."""
    pairs = [(old, new) for old, new in zip(baseline, other, strict=True) if source.inputs and old != new]
    return all(len(old) == len(new) and (source.batch_axes or new[0] != batch_size) for old, new in pairs)


def _pinned_axes(shapes: Mapping[str, PartialShape], source: Signature, batch: Overrides) -> list[dict[InputAxis, int]]:
    """Groups the axes that are fixed in the module but dynamic in its file: first all, then by dimension name."""
    groups: dict[object, dict[InputAxis, int]] = {}
    for name, shape in shapes.items():
        for axis, (size, declared) in enumerate(zip(shape, source.shape(name, len(shape)), strict=True)):
            if size is not None and not isinstance(declared, int) and (name, axis) not in batch:
                groups.setdefault(declared or (name, axis), {})[name, axis] = size
    together = {input_axis: size for group in groups.values() for input_axis, size in group.items()}
    return [together] * (len(groups) > 1) + list(groups.values())
