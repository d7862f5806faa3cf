"""Decides what a drawing shows: which nodes get a box, which scopes stay closed, and the arrows between them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from fei.graph.core import ConstantOp, Node, Role, Symbol, walk
from fei.runtime.parameter import Kind
from fei.viz.labels import family, plain_title
from fei.viz.model_info import Model
from fei.viz.scopes import Depth, Run, Scope, Scopes

_WEIGHTED = ("convolution", "dense", "sequence", "normalization")


@dataclass(eq=False)
class Box:
    """One node, or all those of some `closed` scopes. `scope` is the cluster that it is drawn in."""

    scope: Scope
    name: str
    closed: Run
    nodes: list[Node] = field(default_factory=list)


class Diagram:
    """`folded` nodes become text in their users' boxes, and `hidden` ones are weights that are not drawn."""

    def __init__(self, model: Model, weights: bool, depth: Depth, expand: Collection[str]) -> None:
        self.model, nodes = model, model.graph.nodes
        self._ends = {symbol.node for symbol in model.outputs.values()}
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for each in node.inputs:
                self._users[each.node].append(node)
        self.folded = self._find_folded()
        self.weights = self._find_weights()
        self.hidden = set() if weights else self.weights
        layers = [node for node in nodes if node not in self.folded and node not in self.weights]
        scopes = Scopes(model, layers, self.weights, self._users)
        closed = scopes.close(depth, expand)

        boxes: dict[Node | Run, Box] = {}
        self.box_of: dict[Node, Box] = {}
        for node in nodes:
            if node not in self.folded and node not in self.hidden:
                run, (scope, name) = closed[node], scopes.places[node]
                if run:
                    scope, name = run[0][:-1], run[0][-1] + (f" … {run[-1][-1]}" if len(run) > 1 else "")
                box = self.box_of[node] = boxes.setdefault(run or node, Box(scope, name, run))
                box.nodes.append(node)
        self.boxes = list(boxes.values())

    def arrows(self, among: Collection[Node] | None = None) -> Iterator[tuple[Symbol, Box, Box]]:
        """Each tensor that passes from one box to another, once."""
        seen = set()
        for node, box in self.box_of.items():
            for each in node.inputs:
                source = self.box_of.get(each.node)
                is_wanted = among is None or (node in among and each.node in among and self.model.is_float(each))
                if source and source is not box and is_wanted and (each, box) not in seen:
                    seen.add((each, box))
                    yield each, source, box

    def parameters(self, box: Box) -> list[Node]:
        """The parameters that a box's layers use."""
        weights = [each for node in box.nodes for each in node.inputs if each.node in self.weights]
        return [node for node in dict.fromkeys([*walk(weights), *box.nodes]) if node in self.model.parameters]

    def heads(self) -> dict[str, Symbol]:
        """The outputs that a backward pass starts from: the loss, or else the scalars, or else all."""
        model = self.model
        losses = {name: each for name, each in model.outputs.items() if each is model.loss}
        return (
            losses or {name: each for name, each in model.outputs.items() if model.shape(each) == ()} or model.outputs
        )

    def differentiated(self) -> set[Node]:
        """The nodes that a gradient passes through from the heads to the trainable parameters, or else inputs."""
        model = self.model
        active = {node for node, kind in model.kinds.items() if kind is Kind.GRADIENT}
        active = active or {node for node, kind in model.kinds.items() if kind is Kind.PLACEHOLDER}
        for node in model.graph.nodes:
            passes = plain_title(node) not in ("stopgradient", "blockgrad") and any(map(model.is_float, node.outputs))
            if passes and node not in self.folded and any(x.node in active and model.is_float(x) for x in node.inputs):
                active.add(node)
        reached = {each.node for each in self.heads().values()} & active
        for node in reversed(model.graph.nodes):
            if node in reached:
                reached.update(each.node for each in node.inputs if each.node in active)
        return reached

    def _find_folded(self) -> set[Node]:
        """Constants, lengths, and sums done on them."""
        folded: set[Node] = set()
        for node in self.model.graph.nodes:
            title = plain_title(node)
            is_source = isinstance(node.op, ConstantOp) or title in ("constant", "size", "shape")
            is_derived = bool(node.inputs) and all(each.node in folded for each in node.inputs)
            makes_tensor = title in ("arange", "range", "full", "constantofshape", "uniform", "normal")
            if node not in self._ends and (is_source or (is_derived and not makes_tensor)):
                folded.add(node)
        return folded

    def _find_weights(self) -> set[Node]:
        """The parameters of layers, and their transposes. A free parameter, as in `x + b`, is part of the story."""
        model, graph = self.model, self.model.graph
        static = set(model.parameters)
        for node in graph.nodes:
            sources = {each.node for each in node.inputs} - self.folded
            if sources and sources <= static and family(node) == "shape" and node not in self.folded:
                static.add(node)
        weights: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in static and node not in self._ends:
                name = graph.names[node]
                has_role = graph.role(name) in (Role.WEIGHT, Role.BIAS, Role.STATISTIC)
                is_used_so = all(user in weights or family(user) in _WEIGHTED for user in self._users[node])
                if has_role or is_used_so or re.search(r"[._](weight|bias|gamma|beta)$", name):
                    weights.add(node)
        return weights
