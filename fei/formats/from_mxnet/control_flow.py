"""`_foreach`, `_while_loop` and `_cond`, as `scan`, `while_loop` and `cond`.

In the file, a subgraph has variables of its own, and attributes say which of the node's inputs each stands for.
"""

import re
from collections.abc import Callable, Mapping, Sequence

from fei.errors import ModelFileError
from fei.formats.from_mxnet.symbol_file import Body, MXNetNode, Reference, Subgraph
from fei.graph.core import Symbol
from fei.graph.functions import FlatFunction, define
from fei.ops.base.size import size
from fei.ops.control.cond import CondFunction
from fei.ops.control.scan import ScanFunction
from fei.ops.control.while_loop import WhileFunction


def inline_subgraphs(nodes: Sequence[MXNetNode], body: Body | None = None) -> list[MXNetNode]:
    """All nodes in one topological order, in which those of a body read the outer tensors directly.

    A control flow node gets `bodies`. Its inputs become its `operands`, and then its bodies' results. A body's argument
    is a `_copy` of an operand, which the builder replaces with the carry or the row.
    """
    flat = []
    for node in nodes:
        node.body = body
        if node.subgraphs:
            flat += _Inliner(node).inline()
        flat.append(node)
    return flat


def operands(node: MXNetNode) -> list[Reference]:
    """The first carries and the scanned tensors of a loop, or the condition of a `_cond`."""
    return node.inputs[: len(node.inputs) - sum(len(body.results) for body in node.bodies)]


def apply_control_flow(
    node: MXNetNode, inputs: Sequence[Symbol], function_of: Callable[[Body], FlatFunction], name: str
) -> list[Symbol]:
    """The node's outputs, given its `operands`. MXNet lists the stacked outputs first, and fei the carries."""
    functions, count = [function_of(body) for body in node.bodies], len(node.bodies[-1].results)
    if node.op == "_cond":
        names = tuple(f"output {i}" for i in range(count))
        return list(CondFunction(names).apply(*inputs, *(define(function, ()) for function in functions), name=name))
    n = carry_count(node)
    names = tuple(f"state {i}" for i in range(n))
    if node.op == "_foreach":
        step = define(functions[0], inputs[:n], inputs[n:])
        outputs = ScanFunction(names, count - n).apply(step, size(inputs[n], 0), *inputs, name=name)
    else:
        condition, step = (define(function, inputs) for function in functions)
        limit = _number(node, "max_iterations")
        outputs = WhileFunction(names, count - n).apply(condition, step, limit, *inputs, name=name)
    return [*outputs[n:], *outputs[:n]]


def carry_count(node: MXNetNode) -> int:
    """How many of a node's `operands` are carries."""
    return 0 if node.op == "_cond" else len(node.bodies[-1].results) - _number(node, "num_out_data")


class _Inliner:
    """Connects the subgraphs of one node to the graph around it."""

    def __init__(self, node: MXNetNode) -> None:
        self.node, self.nodes = node, list[MXNetNode]()

    def inline(self) -> list[MXNetNode]:
        node = self.node
        connectors: dict[str, tuple[Callable[..., list[Reference]], int]] = {
            "_foreach": (self.foreach, 1),
            "_while_loop": (self.while_loop, 2),
            "_cond": (self.cond, 3),
        }
        connect, count = connectors[node.op]
        self.check(len(node.subgraphs) == count)
        self.check(len(node.subgraphs[-1].heads) == _number(node, "num_outputs"))
        own = connect(*node.subgraphs)
        node.inputs = [*own, *(result for body in node.bodies for result in body.results)]
        return self.nodes

    def foreach(self, step: Subgraph) -> list[Reference]:
        rows, states, others = (_numbers(self.node, f"{key}_locs") for key in ("in_data", "in_state", "remain"))
        places = [*rows, *states, *others]  # of each of the node's inputs among the subgraph's
        self.check(bool(rows) and sorted(places) == list(range(len(self.node.inputs))))
        passed = [*range(len(rows), len(rows) + len(states)), *range(len(rows))]
        self.add_step(step, sorted(range(len(places)), key=places.__getitem__), passed, len(states))
        return [self.node.inputs[i] for i in passed]

    def while_loop(self, condition: Subgraph, step: Subgraph) -> list[Reference]:
        sources, states = _numbers(self.node, "func_input_locs"), _numbers(self.node, "func_var_locs")
        self.check(bool(states) and max(states) < len(sources) and len(condition.heads) == 1)
        passed = [sources[i] for i in states]
        self.node.bodies.append(self.add_body(condition, _numbers(self.node, "cond_input_locs"), passed))
        self.add_step(step, sources, passed, len(passed))
        return [self.node.inputs[i] for i in passed]

    def cond(self, condition: Subgraph, yes: Subgraph, no: Subgraph) -> list[Reference]:
        self.check(len(condition.heads) == 1 and len(yes.heads) == len(no.heads))
        chosen = self.add_nodes(condition, _numbers(self.node, "cond_input_locs"), {}, self.node.body)
        for graph, key in ((yes, "then_input_locs"), (no, "else_input_locs")):
            self.node.bodies.append(self.add_body(graph, _numbers(self.node, key), ()))
        return chosen

    def add_step(self, graph: Subgraph, sources: Sequence[int], passed: Sequence[int], carried: int) -> None:
        stacked = _number(self.node, "num_out_data")
        self.check(len(graph.heads) == stacked + carried)
        body = self.add_body(graph, sources, passed)
        body.results = [*body.results[stacked:], *body.results[:stacked]]
        self.node.bodies.append(body)

    def add_body(self, graph: Subgraph, sources: Sequence[int], passed: Sequence[int]) -> Body:
        """A body whose arguments take the node's inputs at the positions `passed`."""
        self.check(len(set(passed)) == len(passed) and all(i < len(self.node.inputs) for i in passed))
        body = Body([], [])
        body.arguments = [MXNetNode("_copy", self.node.name, {}, [self.node.inputs[i]], body=body) for i in passed]
        self.nodes += body.arguments
        body.results = self.add_nodes(graph, sources, dict(zip(passed, body.arguments, strict=True)), body)
        return body

    def add_nodes(
        self, graph: Subgraph, sources: Sequence[int], arguments: Mapping[int, MXNetNode], body: Body | None
    ) -> list[Reference]:
        """Add a subgraph whose variables stand for the node's inputs at `sources`, and give its results."""
        variables = [node for node in graph.nodes if node.op == "null"]
        self.check(len(variables) == len(sources) and all(i < len(self.node.inputs) for i in sources))
        outer = {
            variable: (arguments[i], 0) if i in arguments else self.node.inputs[i]
            for variable, i in zip(variables, sources, strict=True)
        }
        inner = [node for node in graph.nodes if node not in outer]
        for node in inner:
            node.inputs = [outer.get(reference[0], reference) for reference in node.inputs]
        self.nodes += inline_subgraphs(inner, body)
        return [outer.get(reference[0], reference) for reference in graph.heads]

    def check(self, fits: bool) -> None:
        if not fits:
            raise ModelFileError(f"the subgraphs of {self.node.name!r:.80} do not fit its inputs and attributes")


def _numbers(node: MXNetNode, key: str) -> list[int]:
    if not re.fullmatch(r"[\[\]()\s,\dL]+", text := node.attrs.get(key, "")) or re.search(r"\d{16}", text):
        raise ModelFileError(f"the {key} of {node.name!r:.80} cannot be {text!r:.80}")
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _number(node: MXNetNode, key: str) -> int:
    if len(numbers := _numbers(node, key)) != 1:
        raise ModelFileError(f"the {key} of {node.name!r:.80} must be one number")
    return numbers[0]
