"""Shape inference: traces the user's graph, and solves for the shapes of its variables on the way."""

import contextlib
import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping, Sequence

from fei.errors import FeiError, GraphError, ShapeError, UnknownShape
from fei.graph.core import ConstantOp, Node, Role, Symbol, walk
from fei.graph.functions import BodyStart, Closure, Function, FunctionParts, enclosing_bodies, parts_of
from fei.graph.graph import Graph
from fei.graph.integer_inputs import IntegerTracker
from fei.graph.subgraph import nodes_between
from fei.graph.symbolic_dim import Dim, SymbolicDim
from fei.graph.tracer import Tracer, keep_typed
from fei.graph.types import INT64, DType, PartialShape, Shape, TensorType, agree
from fei.graph.variable import IdentityBarrier, Variable


def trace(
    graph: Graph,
    outputs: Iterable[Symbol],
    tracer: Tracer,
    shapes: Mapping[str, Sequence[Dim | None]],
    *,
    dtypes: Mapping[str, DType] | None = None,
    supply: Callable[[str, TensorType], Symbol] | None = None,
    optional: Container[str] = (),
) -> dict[Symbol, Symbol]:
    """The typed symbol for each of the user's symbols that `outputs` depend on.

    `shapes` and `dtypes` override what variables declare. `supply` gives the symbol to put in a variable's place.
    If only `optional` variables stay unknown, what depends on them is left out. A layer that `shapes` names is supplied
    like a variable, in place of everything upstream.
    """
    fed = {node for node in graph.nodes if node.inputs and graph.names[node] in shapes}
    results = dict.fromkeys(outputs)
    nodes = walk(results, fed)
    readers = Counter([*results, *(x for node in nodes for x in node.inputs)])
    tracer.shared = {x for x, count in readers.items() if count > 1}
    solver = _Solver(graph, nodes, tracer, dtypes or {}, supply or tracer.input)
    with tracer.active():
        solver.solve(shapes, optional)
    return dict(solver.traced)


def infer_types(graph: Graph, shapes: Mapping[str, PartialShape]) -> dict[Symbol, TensorType]:
    """The type of every symbol in a graph. A declared shape fills in, and must agree with, a given one."""
    merged = {name: merge_declared(graph, name, shape) for name, shape in shapes.items()}
    tracer = Tracer(keep_typed, float_type=graph.float_type())
    traced = trace(graph, [node.outputs[0] for node in graph.nodes], tracer, merged)
    return {symbol: tracer.resolve_weak(typed).type for symbol, typed in traced.items()}


def merge_declared(graph: Graph, name: str, shape: PartialShape) -> PartialShape:
    """A shape given at bind, checked against the variable's own."""
    declared = graph.declared_shape(name)
    if declared is None:
        return shape
    if not agree(declared, shape):
        raise ShapeError(
            f"{name} was given the shape {shape}, but it declares {declared}.", location=graph.variables[name].location
        )
    return tuple(own if given is None else given for own, given in zip(declared, shape, strict=True))


class _Solver:
    """Propagates shapes forward, and from layers back to their parameters, until nothing changes.

    The nodes of a body are traced in their place for their shapes alone, and again whenever its function is called.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: list[Node],
        tracer: Tracer,
        dtypes: Mapping[str, DType],
        supply: Callable[[str, TensorType], Symbol],
    ) -> None:
        self.graph, self.nodes, self.tracer, self.dtypes, self.supply = graph, nodes, tracer, dtypes, supply
        self.traced: MutableMapping[Symbol, Symbol] = {}
        self.bodies = enclosing_bodies(nodes)
        self.partial: dict[Node, Sequence[Dim | None]] = {}
        self.integers = IntegerTracker(tracer)
        self.watched = {symbol for node in nodes for symbol in node.op.watches(*node.inputs)}

    def solve(self, shapes: Mapping[str, Sequence[Dim | None]], optional: Container[str]) -> None:
        variables = [node for node in self.nodes if isinstance(node.op, Variable) or self.graph.names[node] in shapes]
        for node in variables:
            name = self.graph.names[node]
            if name in shapes:
                self.define(node, shapes[name])
            elif (declared := self.graph.declared_shape(name)) is not None:
                self.suggest(node, declared)

        pending = [node for node in self.nodes if not isinstance(node.op, Variable)]
        while True:
            progress = len(self.traced)
            pending = [node for node in pending if not self.advance(node)]
            unknown = [node for node in variables if node.outputs[0] not in self.traced]
            if not pending and not unknown:
                return
            if len(self.traced) == progress and not self.fall_back(unknown):
                unknown = [node for node in unknown if self.graph.names[node] not in optional]
                if not unknown:
                    return
                names = [self.graph.names[node] for node in unknown]
                others = f" The same goes for {', '.join(names[1:6])}{', ...' * (len(names) > 6)}." * (len(names) > 1)
                raise UnknownShape(
                    f"nothing determines the shape of {names[0]}. If it is an input, give its shape in `data`; "
                    f"if it is a parameter, give it a shape or a value.{others}",
                    location=unknown[0].location,
                )

    def fall_back(self, unknown: list[Node]) -> bool:
        """If inference stalls, use a variable's declared shape, or the shape of its initial value."""
        for node in unknown:
            variable = self.graph.variable(self.graph.names[node])
            declared = self.graph.declared_shape(self.graph.names[node])
            if (shape := variable.literal_shape() if declared is None else declared) is not None:
                self.define(node, shape)
                return True
        return False

    def suggest(self, node: Node, shape: Sequence[Dim | None]) -> None:
        """Merge a partial shape into what is known of a variable's. The layer itself reports a conflict."""
        known = self.partial.setdefault(node, shape)
        if len(known) == len(shape):
            known = self.partial[node] = [b if a is None else a for a, b in zip(known, shape, strict=True)]
        if None not in known:
            self.define(node, known)

    def define(self, node: Node, shape: Sequence[Dim | None]) -> None:
        name = self.graph.names[node]
        declared = None if node.inputs else self.graph.declared_dtype(name)  # a layer that is fed declares none
        dtype, is_index = self.dtypes.get(name, declared), self.graph.role(name) is Role.INDEX
        if dtype is None:
            dtype = INT64 if is_index else self.tracer.float_type
        elif dtype.kind == "i" and declared is None and not is_index and not node.inputs:
            self.integers.symbols.add(node.outputs[0])
        dims = (
            SymbolicDim(f"{name}[{axis}]" if axis else "N") if dim is None else dim for axis, dim in enumerate(shape)
        )
        typed = self.supply(name, TensorType(tuple(dims), dtype))
        is_computed = bool(typed.node.inputs)  # as a packed weight is, which rewrites may look through
        self.traced[node.outputs[0]] = (
            IdentityBarrier()(typed) if is_computed and node.outputs[0] in self.watched else typed
        )

    def advance(self, node: Node) -> bool:
        """Trace a node, if its inputs are known or follow from each other."""
        if node.outputs[0] in self.traced:
            return True
        with self.explaining(node):
            if not self.is_ready(node):
                for symbol, shape in zip(node.inputs, node.op.infer_inputs(*self.known(node)), strict=False):
                    if shape is not None and symbol not in self.traced:
                        self.infer_back(symbol, tuple(shape))
                if not self.is_ready(node):
                    return False
            with self.tracer.nested(self.tracer.key) if node in self.bodies else contextlib.nullcontext():
                self.apply(node)
        return True

    def apply(self, node: Node) -> None:
        self.tracer.origin, self.tracer.layer = node, self.graph.names[node]
        if isinstance(node.op, Function):
            outputs = Closure(functools.partial(self.call, parts_of(node), self.traced)).apply()
        else:
            outputs = self.integers.apply(node, [self.traced[x] for x in node.inputs])
        if len(outputs) != len(node.outputs):
            raise GraphError(f"{node.op.kind} gave {len(outputs)} outputs, but its output_count differs.")
        for symbol, typed in zip(node.outputs, outputs, strict=True):
            self.assign(symbol, typed)

    def assign(self, symbol: Symbol, typed: Symbol) -> None:
        if symbol in self.watched and symbol in self.integers.symbols and typed.dtype.kind == "i":
            typed = typed.astype(self.tracer.float_type)
        self.traced[symbol] = IdentityBarrier()(typed) if symbol in self.watched else typed

    def call(self, function: FunctionParts, outside: MutableMapping[Symbol, Symbol], *values: Symbol) -> list[Symbol]:
        """Trace the body of a function on some arguments. A body within it is traced by its own function."""
        start, arguments, results = function
        if not isinstance(start.op, BodyStart) or len(values) != len(arguments):
            raise GraphError("its function does not fit it")
        caller, self.traced = (self.traced, self.tracer.origin, self.tracer.layer), ChainMap({}, outside)
        for argument, value in zip(arguments, values, strict=True):
            self.assign(argument, value)
        given = set(arguments)
        for node in nodes_between(results, lambda x: x in given or start not in self.bodies.get(x.node, ())):
            if self.bodies[node][-1] is start:
                with self.explaining(node):
                    self.apply(node)
        typed = [self.traced[x] for x in results]
        self.traced, self.tracer.origin, self.tracer.layer = caller
        return typed

    def infer_back(self, symbol: Symbol, shape: Shape) -> None:
        """Propagate a required shape back to a variable, as through the transpose of a tied weight."""
        path = []
        while not isinstance(symbol.node.op, Variable):
            missing = [x for x in symbol.node.inputs if x not in self.traced]
            earlier = symbol.node.op.infer_back(shape, *self.known(symbol.node)) if len(missing) == 1 else None
            if earlier is None:
                return
            path.append(symbol.node)
            symbol, shape = missing[0], earlier
        self.suggest(symbol.node, shape)
        for node in reversed(path):
            self.advance(node)

    def known(self, node: Node) -> list[Symbol | None]:
        return [self.traced.get(x) for x in node.inputs]

    def is_ready(self, node: Node) -> bool:
        return all(x in self.traced for x in node.inputs)

    @contextlib.contextmanager
    def explaining(self, node: Node) -> Iterator[None]:
        """Add the node's name, its inputs' shapes and the user's line to a rule's error."""
        try:
            yield
        except FeiError as error:
            if error.location:
                raise
            raise type(error)(self.explain(node, error.message), location=node.location or "a loaded graph") from None

    def explain(self, node: Node, reason: str) -> str:
        shown = [
            f"{self.graph.name(x)} {self.traced[x].shape}"
            for x in node.inputs
            if x in self.traced
            and (not isinstance(x.node.op, ConstantOp | Function | BodyStart) or self.traced[x].ndim)
        ]
        listed = " and ".join(filter(None, [", ".join(shown[:-1][:7]), *shown[-1:]]))
        return f"cannot compute {self.graph.names[node]}{listed and ' from '}{listed}: {reason.rstrip('.')}."
