"""Dead code elimination through loops and conditionals, and the merging of loops that differ only in their results.

A scan's gradient runs the forward loop again, with the values that it needs as further results. Merged, they run once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from fei.graph.core import Node, Symbol, walk
from fei.graph.subgraph import ControlFlow


def prune(roots: Sequence[Symbol]) -> tuple[list[Node], dict[Symbol, list[Symbol]]]:
    """The nodes that compute `roots`, in topological order, and the old symbols that each new output stands for."""
    nodes = walk(roots)
    if not any(isinstance(node.op, ControlFlow) for node in nodes):
        return nodes, {}
    live = _live(nodes, roots)
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in (node for node in nodes if any(y in live for y in node.outputs)):
        parameters = node.op.bodies[0].parameters if isinstance(node.op, ControlFlow) else ()
        # Copies of one loop share their parameters. Any other node is a group of its own.
        groups[tuple(map(id, (*parameters, *node.inputs))) if parameters else node].append(node)
    aliases: dict[Symbol, list[Symbol]] = defaultdict(list)
    return [_merged(group, live, aliases) for group in groups.values()], aliases


def _live(nodes: Sequence[Node], roots: Iterable[Symbol]) -> set[Symbol]:
    """The symbols that the roots read."""
    live = set(roots)
    for node in reversed(nodes):
        if used := [y.index for y in node.outputs if y in live]:
            if isinstance(node.op, ControlFlow):
                live.update([node.inputs[0], *(node.inputs[1 + i] for i in _positions(node.op, used))])
            else:
                live.update(node.inputs)
    return live


def _positions(op: ControlFlow, used: Iterable[int]) -> list[int]:
    """The parameters that some results need. A carried one needs its own result in turn."""
    wanted = {*used, *range(op.own_results)}
    while True:
        results = [body.results[i] for body in op.bodies for i in wanted]
        live = _live(walk(results), results)
        positions = {i for i, x in enumerate(op.bodies[0].parameters) if x in live or (i < op.carried and i in wanted)}
        if (carries := {i for i in positions if i < op.carried}) <= wanted:
            return sorted(positions)
        wanted |= carries


def _merged(group: list[Node], live: set[Symbol], aliases: dict[Symbol, list[Symbol]]) -> Node:
    """One node that gives the live outputs of a group."""
    if not isinstance(op := group[0].op, ControlFlow):
        return group[0]
    positions: set[int] = set()
    outputs: dict[Hashable, list[Symbol]] = defaultdict(list)  # by a carry's position, or else by the results
    results: dict[Hashable, list[Symbol]] = {i: [body.results[i] for body in op.bodies] for i in range(op.carried)}
    for node in group:
        assert isinstance(node.op, ControlFlow)
        used = [y for y in node.outputs if y in live]
        positions.update(_positions(node.op, [y.index for y in used]))
        for y in used:
            own = [body.results[y.index] for body in node.op.bodies]
            outputs[key := y.index if y.index < op.carried else tuple(map(id, own))].append(y)
            results[key] = own
    first, order = group[0], sorted(positions)
    keys = [key for key in results if key in positions or isinstance(key, tuple)]
    op = op.restricted(order, zip(*(results[key] for key in keys), strict=True))
    inputs = [first.inputs[0], *(first.inputs[1 + i] for i in order)]
    merged = Node(op, inputs, origin=first.origin, phase=first.phase)
    for key, y in zip(keys, merged.outputs, strict=True):
        aliases[y] = outputs[key]
    return merged
