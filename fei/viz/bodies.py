"""A graph as it is shown: the layers inside loops and branches, without the nodes that make functions of them."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fei.formats.from_onnx.ir import Body
from fei.formats.from_onnx.node import OnnxNode
from fei.formats.from_onnx.traced_bodies import traced_bodies
from fei.graph.core import ConstantOp, Node, Op, Symbol
from fei.graph.functions import (
    BodyCapture,
    BodyInput,
    BodyStart,
    Function,
    FunctionParts,
    enclosing_bodies,
    functions_of,
)
from fei.graph.graph import Graph
from fei.graph.symbolic_dim import Dim
from fei.graph.tracer import Tracer
from fei.ops.base.size import Size, dim_of
from fei.ops.control.cond import CondFunction
from fei.ops.control.scan import ScanFunction
from fei.ops.control.while_loop import UNBOUNDED, WhileFunction

BRANCHES = ("if true", "if false")


class Port(Op):
    """Where a carry, a row or the step's number enters a body. Its input is the first carry, or all the rows."""


@dataclass(eq=False)
class Region:
    """A loop or a conditional. `steps` is a scan's number of steps, or a while loop's limit, if that is known."""

    name: str
    op: Op
    steps: Dim | None = None
    ports: list[Node] = field(default_factory=list)


class Part(NamedTuple):
    """One body of a region. A loop's step has no name."""

    region: Region
    name: str


Parts: TypeAlias = tuple[Part, ...]


class Flattened:
    """A copy of a graph, in which a loop or a conditional directly reads the results of its bodies.

    Attributes:
        graph: The copy.
        copies: The copy of each symbol.
        traced: The typed symbols of the copy. Inside a body, they are those of one run.
        regions: The region of each node that is a loop or a conditional.
        parts: The bodies around each node that is in one, from the outermost.
        feedback: The next value of each carry's port.
        conditions: Each condition, with the node that it controls.
    """

    def __init__(self, graph: Graph, traced: Mapping[Symbol, Symbol], tracer: Tracer) -> None:
        self.graph, self.traced, self._imported = copy.copy(graph), dict(traced), traced_bodies(tracer)
        self.graph.nodes, self.graph.names = [], {}
        self.copies: dict[Symbol, Symbol] = {}
        self.regions: dict[Node, Region] = {}
        self.parts: dict[Node, Parts] = {}
        self.feedback: dict[Node, Symbol] = {}
        self.conditions: set[tuple[Symbol, Node]] = set()
        self._starts: dict[Node, Part] = {}
        self._twins: dict[Symbol, Symbol] = {}  # a while loop's two functions take the same carries
        read, counts = set(graph.outputs), set[Symbol]()
        for node in graph.nodes:
            count = self._note_region(node, graph.names[node]) if functions_of(node) else None
            read.update(x for x in node.inputs if x is not count)
            if count is not None and isinstance(count.node.op, Size | ConstantOp):
                counts.add(count)  # shown in the region's title, so it is no node unless another reads it
        enclosing = enclosing_bodies(graph.nodes)
        for node in graph.nodes:
            if node.outputs[0] in read or node.outputs[0] not in counts:
                parts = tuple(self._starts[start] for start in enclosing.get(node, ()) if start in self._starts)
                self._copy(node, graph.names[node], parts)
        self.graph.outputs = [self.copies[x] for x in graph.outputs]
        members: defaultdict[Region | None, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            members[self.parts[node][-1].region if node in self.parts else None].append(node)
        self.graph.nodes = list(self._in_order(members, None))

    def _in_order(self, members: Mapping[Region | None, list[Node]], region: Region | None) -> Iterator[Node]:
        """Yields a region's nodes, with the bodies of each region within it together, just before its own node."""
        for node in members[region]:
            if node in self.regions:
                yield from self._in_order(members, self.regions[node])
            yield node

    def _note_region(self, node: Node, name: str) -> Symbol | None:
        """Make a node's region, and return the symbol for its number of steps."""
        functions, region = functions_of(node), Region(name, node.op)
        names = BRANCHES if isinstance(node.op, CondFunction) else ("condition", "")[-len(functions) :]
        self._starts.update((f.start, Part(region, own)) for f, own in zip(functions, names, strict=True))
        if isinstance(node.op, CondFunction):
            return None
        self._twins.update(zip(functions[-1].arguments, functions[0].arguments, strict=False))
        region.steps = steps_of(node, self.traced)
        return node.inputs[len(functions)]

    def _copy(self, node: Node, name: str, parts: Parts) -> None:
        y, typed = node.outputs[0], [self.traced.get(y) for y in node.outputs]
        inputs = [self.copies[x] for x in node.inputs if x in self.copies]
        if isinstance(node.op, BodyStart | Function):
            return
        if isinstance(node.op, BodyCapture) or self._twins.get(y, y) is not y:
            self.copies[y] = self.copies[self._twins.get(y, node.inputs[0])]
            return
        if isinstance(node.op, BodyInput) and parts:
            new = self._add_port(inputs, name, typed[0], parts)
        elif functions := functions_of(node):
            new = self._add_exit(node, functions, typed, parts)
        else:
            new = self._add(node.op, inputs, name, typed, parts, node)
        new.label = node.label
        self.copies.update(zip(node.outputs, new.outputs, strict=True))

    def _add(
        self,
        op: Op,
        inputs: Sequence[Symbol],
        name: str,
        typed: Sequence[Symbol | None],
        parts: Parts,
        original: Node | None = None,
    ) -> Node:
        if isinstance(op, OnnxNode) and op.op_type in ("If", "Loop", "Scan") and op.node_def.bodies:
            return self._add_imported(op, inputs, name, typed, parts)
        is_same = original is not None and list(map(id, inputs)) == list(map(id, original.inputs))
        return self._register(original if original and is_same else Node(op, inputs), name, typed, parts)

    def _register(self, node: Node, name: str, typed: Sequence[Symbol | None], parts: Parts) -> Node:
        self.graph.nodes.append(node)
        self.graph.names[node] = name
        self.traced.update((y, x) for y, x in zip(node.outputs, typed, strict=True) if x is not None)
        if parts:
            self.parts[node] = parts
        return node

    def _add_port(self, inputs: Sequence[Symbol], name: str, typed: Symbol | None, parts: Parts) -> Node:
        region = parts[-1].region
        region.ports.append(self._register(Node(Port(), inputs), name, [typed], (*parts[:-1], Part(region, ""))))
        return region.ports[-1]

    def _add_exit(
        self, node: Node, functions: Sequence[FunctionParts], typed: Sequence[Symbol | None], parts: Parts
    ) -> Node:
        """Add one of fei's own loops or conditionals, whose bodies are already there."""
        op, region = node.op, self._starts[functions[0].start].region
        results = [[self.copies[y] for y in f.results] for f in functions]
        control = node.inputs[0 if isinstance(op, CondFunction) else len(functions)]
        inputs = [self.copies[control]] if control in self.copies else []
        new = self._register(Node(op, [*inputs, *(y for own in results for y in own)]), region.name, typed, parts)
        self.regions[new] = region
        if not isinstance(op, ScanFunction):
            self.conditions.add((inputs[0] if isinstance(op, CondFunction) else results[0][0], new))
        if isinstance(op, ScanFunction | WhileFunction):
            rows = range(len(region.ports) - len(op.carries))
            names = [*op.carries, *(f"row {i}" if len(rows) > 1 else "row" for i in rows)]
            self.graph.names.update(zip(region.ports, names, strict=False))
            self.feedback.update(zip(region.ports[: len(op.carries)], results[-1], strict=False))
        return new

    def _add_imported(
        self, op: OnnxNode, inputs: Sequence[Symbol], name: str, typed: Sequence[Symbol | None], parts: Parts
    ) -> Node:
        """Add an ONNX If, Loop or Scan after the nodes of its subgraphs."""
        definition, region = op.node_def, Region(name, op)
        values = definition.arrange(inputs)
        own, outer = values[: len(op.present)], dict(zip(definition.captured, values[len(op.present) :], strict=True))
        if op.op_type == "If":
            bodies = zip((definition.get("then_branch"), definition.get("else_branch")), BRANCHES, strict=True)
            reads = [*own, *(y for body, key in bodies for y in self._inline(body, outer, (*parts, Part(region, key))))]
            condition = own[0]
        else:
            unread, results = self._inline_loop(op, own, outer, (*parts, Part(region, "")))
            reads, condition = [*unread, *results], results[0] if op.op_type == "Loop" else None
        new = self._register(Node(op, [x for x in reads if x is not None]), name, typed, parts)
        self.regions[new] = region
        if condition is not None:
            self.conditions.add((condition, new))
        return new

    def _inline_loop(
        self, op: OnnxNode, given: Sequence[Symbol | None], outer: Mapping[str, Symbol | None], parts: Parts
    ) -> tuple[list[Symbol | None], list[Symbol]]:
        """Add the ports and the body of an ONNX Loop or Scan. Return the inputs that have no port, and the results.

        A Loop's body also takes the step's number and the condition, and first gives the next condition.
        """
        (body,), values = op.node_def.bodies, dict(outer)
        extra_inputs, extra_outputs = (("step", "condition"), 1) if op.op_type == "Loop" else ((), 0)
        first_row = len(body.inputs) - (0 if extra_inputs else op.node_def.get("num_scan_inputs"))
        used = {*body.outputs, *(key for node in body.nodes for key in node.reads)}
        for i, (key, x) in enumerate(zip(body.inputs, [*given, None, None], strict=False)):
            if key in used:
                name = extra_inputs[i] if i < len(extra_inputs) else f"{'carry' if i < first_row else 'row'} {key}"
                typed = self._imported.get(body, {}).get(key)
                values[key] = self._add_port([] if x is None else [x], name, typed, parts).outputs[0]
        results = self._inline(body, values, parts)
        for key, y in zip(body.inputs[len(extra_inputs) : first_row], results[extra_outputs:], strict=False):
            if (port := values.get(key)) is not None:
                self.feedback[port.node] = y
        return [x for key, x in zip(body.inputs, given, strict=False) if key not in values], results

    def _inline(self, body: Body, outer: Mapping[str, Symbol | None], parts: Parts) -> list[Symbol]:
        values, typed = {key: x for key, x in outer.items() if x is not None}, self._imported.get(body, {})
        for node in body.nodes:
            op = OnnxNode.showing(node)
            new = self._add(op, [values[key] for key in node.reads], node.name, [*map(typed.get, node.outputs)], parts)
            values.update(zip(node.outputs, new.outputs, strict=True))
        return [values[key] for key in body.outputs]


def steps_of(loop: Node, traced: Mapping[Symbol, Symbol]) -> Dim | None:
    """A scan's number of steps, or a while loop's limit, if that is known."""
    count = traced.get(loop.inputs[len(functions_of(loop))])
    return None if count is None or dim_of(count) == UNBOUNDED else dim_of(count)
