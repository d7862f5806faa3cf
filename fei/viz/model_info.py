"""The variable kinds and inferred shapes of a model, for drawings and summaries."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fei.errors import BadArgument, UnknownShape, suggest
from fei.formats.net import Net
from fei.graph.core import Node, Role, Symbol
from fei.graph.functions import BodyInput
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
from fei.viz.bodies import Flattened, Region
from fei.viz.flops import layer_multiply_adds, primitives_by_layer


class ModelInfo:
    """A symbol, a mapping of symbols, a `Net`, a module or an executor, traced as far as its shapes are known.

    Attributes:
        graph: The graph as it is shown, which `bodies` describes.
        traced: The typed symbol for each of the graph's symbols whose type could be inferred.
        primitives: The traced primitives of each node.
        multiply_adds: Those of each node in all its runs, or None if that is unknown.
        kinds: The kind of each variable.
        parameters: The same, without the inputs.
        untrained: The reason why each frozen parameter or imported constant is not trained, by name.
    """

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
        self.outputs, self.loss, binding = _unpack_model(source)
        self.graph = graph = binding.graph if binding else Graph(self.outputs.values())
        if isinstance(data, tuple | list) and any(not isinstance(item, str) for item in data):
            example = {next(iter(graph.variables), "data"): tuple(data)}
            raise BadArgument(f"data takes each shape by name, as in data={example!r:.80}.", location=user_line())
        given = Inputs(graph, data or (), labels or ())
        shapes = _param_shapes(graph, params, given.names)
        dtypes = {}
        if binding:
            inputs = {*binding.inputs.names, *given.names}
            types = {name: param.buffer.type for name, param in binding.parameters.items() if name not in inputs}
            shapes = binding.inputs.shapes | {name: public_shape(t.shape) for name, t in types.items()} | shapes
            dtypes = {name: t.dtype for name, t in types.items()}
        else:
            inputs = {*given.names, *_unlisted_inputs(graph, shapes, has_data=bool(data))}

        tracer = Tracer(float_type=graph.float_type())
        # As in `bind`, a label's shape may stay unknown.
        optional = {*given.labels, *(binding.inputs.labels if binding else ())} if needs_shapes else graph.variables
        symbols = [node.outputs[0] for node in graph.nodes]
        traced = trace(graph, symbols, tracer, shapes | given.shapes, dtypes=dtypes, optional=optional)
        self._flatten(graph, traced, tracer)
        self._classify(graph, inputs, fixed, binding)
        for node in self.parameters:
            if needs_shapes and self.size(node) is None:
                message = f"the shape of {graph.names[node]} would be {self.shape(node.outputs[0])}. "
                raise UnknownShape(message + "Replace a None in `data` with a length.", location=node.location)
        # A symbolic second axis of an input is nearly always time.
        shaped = [self.traced[x].shape for node in self.kinds if (x := node.outputs[0]) in self.traced]
        time_dims = [shape[1] for shape in shaped if len(shape) in (2, 3) and isinstance(shape[1], SymbolicDim)]
        self._letters = {SymbolicDim("N"): "N"} | {dim: f"T{i + 1 if i else ''}" for i, dim in enumerate(time_dims)}

    def _flatten(self, graph: Graph, traced: Mapping[Symbol, Symbol], tracer: Tracer) -> None:
        """Makes the graph that is shown, and carries the outputs and the costs over to its nodes."""
        self.bodies = bodies = Flattened(graph, traced, tracer)
        self.graph, self.traced, copies = bodies.graph, bodies.traced, bodies.copies
        self.outputs = {name: copies[y] for name, y in self.outputs.items()}
        self.loss = None if self.loss is None else copies[self.loss]
        shown = {
            node: copies[node.outputs[0]].node
            for node in graph.nodes
            if node.outputs[0] in copies and not isinstance(node.op, BodyInput)
        }
        self.primitives = {shown[x]: own for x, own in primitives_by_layer(graph, traced).items() if x in shown}
        counts, self.total_multiply_adds = layer_multiply_adds(graph, traced)
        self.multiply_adds = {copy: counts[node] for node, copy in shown.items()}
        self.is_traced = all(node.outputs[0] in traced for node in graph.nodes)

    def _classify(self, graph: Graph, inputs: set[str], fixed: Patterns, binding: Binding | None) -> None:
        """Finds each variable's kind, and why each of those that are not trained is not."""
        frozen = select(fixed, [name for name in graph.variables if name not in inputs], graph, "fixed")
        if binding:
            frozen |= {name for name, param in binding.parameters.items() if param.kind is Kind.FIXED}
        self.kinds = {
            node: Kind.PLACEHOLDER if name in inputs else self._kind(name, name in frozen)
            for name, node in graph.variables.items()
        }
        self.parameters = {node: kind for node, kind in self.kinds.items() if kind is not Kind.PLACEHOLDER}
        notes = {node: node.label.note for node in graph.nodes if node.label and node.label.note}
        notes |= {x: self._frozen_reason(x) for x, kind in self.kinds.items() if kind is Kind.FIXED and x not in notes}
        self.untrained = {graph.names[node]: note for node, note in notes.items()}

    def _kind(self, name: str, is_frozen: bool) -> Kind:
        if self.graph.is_auxiliary(name):
            return Kind.AUXILIARY
        trains = self.graph.variable(name).trainable and self.is_float(self.graph.variables[name].outputs[0])
        return Kind.GRADIENT if trains and not is_frozen else Kind.FIXED

    def _frozen_reason(self, variable: Node) -> str:
        if not self.is_float(variable.outputs[0]):
            return "integers"
        return "listed in fixed" if self.graph.variable(self.graph.names[variable]).trainable else "not trainable"

    def is_float(self, symbol: Symbol) -> bool:
        """Whether a symbol has a floating-point type. An untraced symbol is assumed to."""
        return symbol not in self.traced or self.traced[symbol].dtype.kind == "f"

    def shape(self, symbol: Symbol) -> PartialShape | None:
        """Returns a symbol's shape, or None if its rank is unknown."""
        return public_shape(self.traced[symbol].shape) if symbol in self.traced else None

    def size(self, variable: Node) -> int | None:
        """Returns a variable's number of elements, or None if it is unknown."""
        shape = self.shape(variable.outputs[0])
        return None if shape is None or None in shape else math.prod(dim or 0 for dim in shape)

    def dim_text(self, dim: Dim) -> str:
        """Formats a dimension, with N for the batch, T for time, and ? for any other symbolic size."""
        if not isinstance(dim, SymbolicDim):
            return str(dim)
        (names, factor), *others = dim.terms.items()
        letters = [self._letters.get(SymbolicDim(name), "?") for name in names]
        return "?" if others or "?" in letters else (str(factor) if factor != 1 else "") + "".join(letters)

    def steps_text(self, region: Region) -> str:
        """Formats a loop's number of steps, or gives an empty string if that is not known."""
        if region.steps is None:
            return ""
        return f"{'up to ' * (region.op.title != 'scan')}{self.dim_text(region.steps)} step{'s' * (region.steps != 1)}"

    def shape_text(self, symbol: Symbol) -> str:
        """Formats a shape, such as N×3×32×32. An unknown shape gives an empty string."""
        if symbol not in self.traced:
            return ""
        if self.traced[symbol].node.op.kind == "TensorSequence":
            return "sequence"
        return "×".join(map(self.dim_text, self.traced[symbol].shape)) or "scalar"


def _unpack_model(source: Any) -> tuple[dict[str, Symbol], Symbol | None, Binding | None]:
    """Returns a model's outputs, loss and binding. `Module` is in a higher layer, so it is duck-typed."""
    for prefix in ("", "_"):
        if isinstance(binding := getattr(source, f"{prefix}binding", None), Binding):
            outputs, loss = dict(getattr(source, f"{prefix}outputs")), getattr(source, "loss", None)
            if loss is not None and not any(y is loss for y in outputs.values()):
                outputs["loss"] = loss
            return outputs, loss, binding
    if not isinstance(source, Symbol | Mapping):
        message = f"expected a symbol, a mapping of names to symbols, a Module or an Executor, not {source!r:.80}."
        raise BadArgument(message, location=user_line())
    return as_outputs(source), None, None


def _param_shapes(graph: Graph, params: Mapping[str, Any] | None, inputs: tuple[str, ...]) -> dict[str, PartialShape]:
    """Returns the shapes in `params`, where a tuple is a shape and anything else is a value."""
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
    """Infers which variables are inputs, although `data` and `labels` do not list them.

    Only variables with no initializer that no layer owns qualify. Those used as labels or indices are inputs. Without
    `data`, so are the first such variable and those of unknown shape.
    """
    candidates = [
        name
        for name in graph.variables
        if name not in params
        and (variable := graph.variable(name)).trainable
        and not (variable.slot or variable.initializer or "__init__" in variable.attrs)
        and graph.role(name) in (None, Role.INDEX, Role.TARGET)
    ]
    labels_and_ids = [name for name in candidates if graph.role(name)]
    if has_data:
        return labels_and_ids
    unsized = [name for name in candidates if (shape := graph.declared_shape(name)) is None or None in shape]
    return [*labels_and_ids, *unsized, *candidates[:1]]
