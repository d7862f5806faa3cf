"""Infers the shapes of a graph's parameters, and initializes them."""

import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping

from numpy.typing import ArrayLike

from fei.backend.buffers import Buffer, PackedBuffer, allocate, allocate_frozen
from fei.backend.packed_array import PackedArray
from fei.errors import BadArgument, BadInitValue, ShapeError, UnknownShape, suggest, warn
from fei.filesystem import release_pages
from fei.graph.core import Role
from fei.graph.graph import Graph
from fei.graph.naming import Label, user_line
from fei.graph.shape_inference import merge_declared, trace
from fei.graph.tracer import Tracer, keep_typed
from fei.graph.types import DType, PartialShape, TensorType, public_shape, static_shape
from fei.init import InitializerLike, Xavier, Zeros, as_initializer, initial_value
from fei.name_patterns import match
from fei.runtime.inputs import Inputs
from fei.runtime.parameter import as_values

# What each unnamed layer was called when it was first bound.
_FIRST_NAMES: weakref.WeakKeyDictionary[Label, str] = weakref.WeakKeyDictionary()


def create_buffers(
    graph: Graph,
    inputs: Inputs,
    *,
    shared: Mapping[str, Buffer],
    params: Mapping[str, ArrayLike] | None,
    initializers: Mapping[str, InitializerLike] | None,
    default_initializer: InitializerLike | None,
    frozen: Collection[str],
    seed: int,
    gpu: int | None,
) -> dict[str, Buffer]:
    """A buffer for each variable that is not an input. Those in `shared` are taken as they are.

    A `frozen` one keeps the stored form of a packed array.
    """
    for argument, table in (("params", params), ("initializers", initializers)):
        if table is not None and not isinstance(table, Mapping):
            raise BadArgument(f"{argument} must be a mapping by name, not {table!r:.80}.", location=user_line())
    names = dict.fromkeys(name for name in graph.variables if name not in inputs.names)
    given = {
        name: value if isinstance(value, PackedArray) else as_values(value, name)
        for name, value in (params or {}).items()
        if name in names
    }
    if params and not given:
        first = next(iter(params))
        message = f"no name in params, such as {first!r}, is a parameter of the graph. {suggest(first, names)}"
        raise BadArgument(message, location=user_line())
    _warn_if_renumbered(graph, names, params or {})
    chosen: dict[str, InitializerLike] = {}
    for pattern, initializer in (initializers or {}).items():
        for name in match(pattern, names, "initializers"):
            if name == pattern or name not in chosen:  # an exact name wins, and then the first pattern
                chosen[name] = initializer

    known = {name: value.shape for name, value in given.items()}
    known |= {name: static_shape(buffer.type.shape) for name, buffer in shared.items()}
    for name in names:
        has_value = name in known or name in chosen or "__init__" in graph.variable(name).attrs
        if graph.role(name) in (Role.INDEX, Role.TARGET) and not has_value:
            message = f"{name} looks like an input. List it in `data` or `labels`, or give it a starting value."
            raise UnknownShape(message, location=graph.variables[name].location)
    types = _solve(graph, inputs, {name: merge_declared(graph, name, shape) for name, shape in known.items()})

    buffers = {}
    for name in names:
        shape, dtype, location = types[name].shape, types[name].dtype, graph.variables[name].location
        if None in public_shape(shape):
            message = f"the shape of {name} would be {public_shape(shape)}. Replace a None in `data` with a length."
            raise UnknownShape(message, location=location)
        if name in shared:
            _check_shared(name, shared[name], dtype, name in frozen, location)
            buffers[name] = shared[name]
        elif isinstance(packed := given.get(name), PackedArray) and name in frozen and dtype == packed.dtype:
            buffers[name] = allocate_frozen(packed, gpu)
        elif name in given:
            buffers[name] = allocate(static_shape(shape), dtype, given[name], gpu)
            release_pages(given[name])  # so that a checkpoint is never resident twice
        else:
            try:
                initializer = as_initializer(_initializer(graph, name, len(shape), chosen, default_initializer))
                value = initial_value(initializer, name, static_shape(shape), dtype, seed)
            except BadInitValue as error:
                raise BadInitValue(f"cannot initialize {name}: {error.message}", location=location) from None
            buffers[name] = allocate(static_shape(shape), dtype, value, gpu)
    return buffers


def _warn_if_renumbered(graph: Graph, names: Collection[str], params: Collection[str]) -> None:
    """Warn if `params` has another number of unnamed layers, so that a generated name may mean another layer."""
    families: dict[str, dict[str, Label]] = defaultdict(dict)
    for name in names:
        node = graph.variables[name]
        if node.label and node.label.name is None:
            families[node.label.scope + node.label.kind][name.removesuffix(node.op.suffix)] = node.label
    for prefix, own in families.items():
        pattern = re.compile(rf"{re.escape(prefix)}\d+(?=\.)")
        given = {found[0] for name in params if (found := pattern.match(str(name)))}
        doubtful = [layer for layer, label in own.items() if layer in given and _FIRST_NAMES.get(label) != layer]
        if doubtful and given != own.keys():
            warn(
                f"params at {user_line()} has {len(given)} unnamed {prefix} layers and this graph has {len(own)}, so "
                f"{doubtful[0]} may get the values of another layer: each graph numbers its own from 0. "
                "Give the layers names, or use share= for layers that both graphs have."
            )
        else:
            for layer, label in own.items():
                _FIRST_NAMES.setdefault(label, layer)


def _check_shared(name: str, buffer: Buffer, dtype: DType, is_frozen: bool, location: str | None) -> None:
    if buffer.type.dtype != dtype:
        raise ShapeError(f"{name} is {dtype} here, but the shared one is not.", location=location)
    if isinstance(buffer, PackedBuffer) and not is_frozen:
        message = (
            f"{name} would train here, but the shared one is frozen and stored in a smaller type than "
            "float32. List it in `fixed`, or bind the module that trains it first and share that one."
        )
        raise BadArgument(message, location=user_line())


def _solve(graph: Graph, inputs: Inputs, known: Mapping[str, PartialShape]) -> dict[str, TensorType]:
    """The type of each variable. A label's shape may stay unknown until a batch arrives."""
    tracer = Tracer(keep_typed, float_type=inputs.float_type)
    everything = [node.outputs[0] for node in graph.nodes]
    traced = trace(graph, everything, tracer, {**inputs.shapes, **known}, optional=inputs.labels)
    return {name: traced[node.outputs[0]].type for name, node in graph.variables.items() if node.outputs[0] in traced}


def _initializer(
    graph: Graph, name: str, rank: int, chosen: Mapping[str, InitializerLike], default: InitializerLike | None
) -> InitializerLike:
    variable, slot = graph.variable(name), graph.slots.get(name)
    own: InitializerLike | None = variable.initializer or variable.attrs.get("__init__")
    if own is not None:
        return own
    if name in chosen:
        return chosen[name]
    if default is not None and (slot is None or slot.role is Role.WEIGHT):
        return default
    return slot.init if slot else Xavier() if rank > 1 else Zeros()
