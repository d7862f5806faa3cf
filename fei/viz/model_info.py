"""What drawings and summaries know of a model: the kind of each variable, and the shapes that can be inferred."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fei.errors import BadArgument, UnknownShape, suggest
from fei.formats.net import Net
from fei.graph.core import Node, Role, Symbol, walk
from fei.graph.graph import Graph, as_outputs
from fei.graph.naming import user_line
from fei.graph.shape_inference import merge_declared, trace
from fei.graph.symbolic_dim import Dim, SymbolicDim
from fei.graph.tracer import Tracer
from fei.graph.types import PartialShape, as_shape, public_shape
from fei.runtime.binding import Binding
from fei.runtime.inputs import Inputs, InputShapes
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.parameter import Kind


class Model:
    """A symbol, a mapping of symbols, a `Net`, a module or an executor, traced as far as its shapes allow."""

    def __init__(
        self,
        source: Any,
        data: InputShapes | None,
        labels: InputShapes | None,
        params: Mapping[str, Any] | None,
        fixed: Patterns,
        *,
        needs_shapes: bool,
    ) -> None:
        if isinstance(source, Net):
            source, data, params = source.outputs, data or source.inputs, params or source.params
        self.outputs, self.loss, binding = _unpack(source)
        self.graph = graph = binding.graph if binding else Graph(self.outputs.values())
        if isinstance(data, tuple | list) and any(not isinstance(each, str) for each in data):
            example = {next(iter(graph.variables), "data"): tuple(data)}
            raise BadArgument(f"data takes each shape by name, as in data={example!r:.80}.", location=user_line())
        given = Inputs(graph, data or (), labels or ())
        shapes = _parameter_shapes(graph, params, given.names)
        dtypes = {}
        if binding:
            inputs = {*binding.inputs.names, *given.names}
            types = {name: each.buffer.type for name, each in binding.parameters.items() if name not in inputs}
            shapes = binding.inputs.shapes | {name: public_shape(each.shape) for name, each in types.items()} | shapes
            dtypes = {name: each.dtype for name, each in types.items()}
        else:
            inputs = {*given.names, *_unlisted_inputs(graph, shapes, has_data=bool(data))}

        self.tracer = Tracer(float_type=graph.float_type())
        # As at bind, a label's shape may stay open.
        optional = {*given.labels, *(binding.inputs.labels if binding else ())} if needs_shapes else graph.variables
        everything = [node.outputs[0] for node in graph.nodes]
        self.traced = trace(graph, everything, self.tracer, shapes | given.shapes, dtypes=dtypes, optional=optional)

        names = [name for name in graph.variables if name not in inputs]
        held = select(fixed, names, graph, "fixed")
        if binding:
            held |= {name for name, each in binding.parameters.items() if each.kind is Kind.FIXED}
        self.kinds = {
            node: Kind.PLACEHOLDER if name in inputs else self._kind(name, name in held)
            for name, node in graph.variables.items()
        }
        self.parameters = {node: kind for node, kind in self.kinds.items() if kind is not Kind.PLACEHOLDER}
        # Why each array does not train. An imported file's constants are not parameters, but could have been.
        notes = {node: node.label.note for node in graph.nodes if node.label and node.label.note}
        notes |= {x: self._why_fixed(x) for x, kind in self.kinds.items() if kind is Kind.FIXED and x not in notes}
        self.untrained = {graph.names[node]: note for node, note in notes.items()}
        for node in self.parameters:
            if needs_shapes and self.size(node) is None:
                message = f"the shape of {graph.names[node]} would be {self.shape(node.outputs[0])}. "
                raise UnknownShape(message + "Replace a None in `data` with a length.", location=node.location)
        # An input's open second axis is nearly always time.
        shaped = [self.traced[x].shape for node in self.kinds if (x := node.outputs[0]) in self.traced]
        times = [shape[1] for shape in shaped if len(shape) in (2, 3) and isinstance(shape[1], SymbolicDim)]
        self._letters = {SymbolicDim("N"): "N"} | {dim: f"T{i + 1 if i else ''}" for i, dim in enumerate(times)}

    def _kind(self, name: str, is_held: bool) -> Kind:
        if self.graph.is_auxiliary(name):
            return Kind.AUXILIARY
        trains = self.graph.variable(name).trainable and self.is_float(self.graph.variables[name].outputs[0])
        return Kind.GRADIENT if trains and not is_held else Kind.FIXED

    def _why_fixed(self, variable: Node) -> str:
        if not self.is_float(variable.outputs[0]):
            return "integers"
        return "listed in fixed" if self.graph.variable(self.graph.names[variable]).trainable else "not trainable"

    def is_float(self, symbol: Symbol) -> bool:
        """Whether a symbol holds floats, for all that is known."""
        return symbol not in self.traced or self.traced[symbol].dtype.kind == "f"

    def shape(self, symbol: Symbol) -> PartialShape | None:
        """A symbol's shape, if even its rank is known."""
        return public_shape(self.traced[symbol].shape) if symbol in self.traced else None

    def size(self, variable: Node) -> int | None:
        """How many numbers a variable holds."""
        shape = self.shape(variable.outputs[0])
        return None if shape is None or None in shape else math.prod(dim or 0 for dim in shape)

    def dim_text(self, dim: Dim) -> str:
        """A length, with N for the batch, T for time, and ? for any other unknown."""
        if not isinstance(dim, SymbolicDim):
            return str(dim)
        (names, factor), *others = dim.terms.items()
        letters = [self._letters.get(SymbolicDim(name), "?") for name in names]
        return "?" if others or "?" in letters else (str(factor) if factor != 1 else "") + "".join(letters)

    def shape_text(self, symbol: Symbol) -> str:
        """Such as N×3×32×32. Empty if unknown."""
        if symbol not in self.traced:
            return ""
        return "×".join(map(self.dim_text, self.traced[symbol].shape)) or "scalar"

    def primitives(self) -> dict[Node, list[Node]]:
        """What each of the user's nodes traces to."""
        found: dict[Node, list[Node]] = {}
        for node in walk(self.traced.values()):
            if node.origin:
                found.setdefault(node.origin, []).append(node)
        return found


def _unpack(source: Any) -> tuple[dict[str, Symbol], Symbol | None, Binding | None]:
    """Modules are defined in a higher layer, so they are known by what they offer."""
    for prefix in ("", "_"):
        if isinstance(binding := getattr(source, f"{prefix}binding", None), Binding):
            outputs, loss = dict(getattr(source, f"{prefix}outputs")), getattr(source, "loss", None)
            if loss is not None and not any(each is loss for each in outputs.values()):
                outputs["loss"] = loss
            return outputs, loss, binding
    if not isinstance(source, Symbol | Mapping):
        message = f"expected a symbol, a mapping of names to symbols, a Module or an Executor, not {source!r:.80}."
        raise BadArgument(message, location=user_line())
    return as_outputs(source), None, None


def _parameter_shapes(
    graph: Graph, params: Mapping[str, Any] | None, inputs: tuple[str, ...]
) -> dict[str, PartialShape]:
    """A tuple is a shape. Anything else is a value, as at bind."""
    if params is not None and not isinstance(params, Mapping):
        raise BadArgument(f"params must be a mapping by name, not {params!r:.80}.", location=user_line())
    shapes = {
        name: merge_declared(graph, name, as_shape(value, name) if isinstance(value, tuple) else np.shape(value))
        for name, value in (params or {}).items()
        if name in graph.variables and name not in inputs
    }
    if params and not shapes:
        first = next(iter(params))
        message = f"no name in params, such as {first!r}, is a parameter of the graph. "
        raise BadArgument(message + suggest(first, graph.variables), location=user_line())
    return shapes


def _unlisted_inputs(graph: Graph, params: Mapping[str, PartialShape], has_data: bool) -> list[str]:
    """Labels and ids give themselves away. With no `data`, so does a variable that nothing else could size or fill."""
    bare = [
        name
        for name in graph.variables
        if name not in params
        and (variable := graph.variable(name)).trainable
        and not (variable.slot or variable.initializer or "__init__" in variable.attrs)
        and graph.role(name) in (None, Role.INDEX, Role.TARGET)
    ]
    answers = [name for name in bare if graph.role(name)]
    if has_data:
        return answers
    open_shaped = [name for name in bare if (shape := graph.declared_shape(name)) is None or None in shape]
    return [*answers, *open_shaped, *bare[:1]]
