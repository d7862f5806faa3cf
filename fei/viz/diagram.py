"""The structure of a drawing: its boxes, its collapsed scopes and the edges between them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from fei.graph.core import ConstantOp, Node, Role, Symbol, walk
from fei.runtime.parameter import Kind
from fei.viz.bodies import Port
from fei.viz.imported import Scope, imported_modules
from fei.viz.labels import family, op_key
from fei.viz.model_info import ModelInfo
from fei.viz.scopes import Depth, ScopeGroup, ScopeTree

HAS_WEIGHTS = ("convolution", "dense", "sequence", "normalization")


@dataclass(eq=False)
class Box:
    """One box of a drawing: a single node, or all the nodes of a group of collapsed scopes.

    Attributes:
        scope: The cluster that contains the box.
        name: The box's heading.
        collapsed: The scopes that the box represents. Empty for a single node.
        nodes: The graph nodes in the box.
    """

    scope: Scope
    name: str
    collapsed: ScopeGroup
    nodes: list[Node] = field(default_factory=list)


class Diagram:
    """A model's nodes, assigned to boxes.

    Attributes:
        folded: Constant nodes, which are shown as text in their consumers' boxes.
        weights: The parameters of layers, and reshapes of them.
        modules: The module of each imported node.
    """

    def __init__(self, model: ModelInfo, weights: bool, depth: Depth, expand: Collection[str]) -> None:
        self.model, nodes = model, model.graph.nodes
        self._output_nodes = {symbol.node for symbol in model.outputs.values()}
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for x in node.inputs:
                self._users[x.node].append(node)
        self.folded = self._find_folded()
        self.weights = self._find_weights()
        layers = [node for node in nodes if node not in self.folded and node not in self.weights]
        self.modules = imported_modules(model, layers)
        scopes = ScopeTree(model, layers, self.weights, self._users, self.modules, cuts_long_scopes=depth == "auto")
        collapsed = scopes.collapse(depth, expand)

        boxes: dict[Node | ScopeGroup, Box] = {}
        self.box_of: dict[Node, Box] = {}
        for node in nodes:
            if node not in self.folded and (weights or node not in self.weights):
                group, (scope, name) = collapsed[node], scopes.places[node]
                if group:
                    scope, name = group[0][:-1], group[0][-1] + (f" … {group[-1][-1]}" if len(group) > 1 else "")
                box = self.box_of[node] = boxes.setdefault(group or node, Box(scope, name, group))
                box.nodes.append(node)
        self.boxes = list(boxes.values())
        self.regions = scopes.regions

    def edges(self, among: Collection[Node] | None = None) -> Iterator[tuple[Symbol, Box, Box]]:
        """Yields each tensor that passes between two boxes, once. `among` keeps only floats between those nodes."""
        seen = set()
        for node, box in self.box_of.items():
            for symbol in node.inputs:
                source = self.box_of.get(symbol.node)
                is_included = among is None or (node in among and symbol.node in among and self.model.is_float(symbol))
                # Arrows that would look the same are drawn once.
                key = (source, self.model.shape_text(symbol)) if source and source.collapsed else symbol
                if source and source is not box and is_included and (key, box) not in seen:
                    seen.add((key, box))
                    yield symbol, source, box

    def feedback(self) -> Iterator[tuple[Box, Box]]:
        """Yields the box that gives each carry's next value, and the box where the carry enters the step."""
        pairs = [(self.box_of.get(y.node), self.box_of[port]) for port, y in self.model.bodies.feedback.items()]
        yield from ((source, port) for source, port in dict.fromkeys(pairs) if source and source is not port)

    def parameters(self, box: Box) -> list[Node]:
        """Returns the parameters that a box's layers use."""
        weights = [x for node in box.nodes for x in node.inputs if x.node in self.weights]
        return [node for node in dict.fromkeys([*walk(weights), *box.nodes]) if node in self.model.parameters]

    def backward_roots(self) -> dict[str, Symbol]:
        """Returns the outputs at which the backward pass starts: the loss, or else the scalars, or else all."""
        model = self.model
        losses = {name: y for name, y in model.outputs.items() if y is model.loss}
        return losses or {name: y for name, y in model.outputs.items() if model.shape(y) == ()} or model.outputs

    def differentiated(self) -> set[Node]:
        """Returns the nodes on the backward pass to the trainable parameters, or to the inputs if there are none."""
        model = self.model
        active = {node for node, kind in model.kinds.items() if kind is Kind.GRADIENT}
        active = active or {node for node, kind in model.kinds.items() if kind is Kind.PLACEHOLDER}
        for node in model.graph.nodes:
            propagates = op_key(node) not in ("stopgradient", "blockgrad") and any(map(model.is_float, node.outputs))
            has_active_input = any(x.node in active and model.is_float(x) for x in node.inputs)
            has_active_input |= node in model.bodies.feedback
            if propagates and has_active_input and node not in self.folded:
                active.add(node)
        reached = {x.node for x in self.backward_roots().values()} & active
        for node in reversed(model.graph.nodes):
            if node in reached:
                reached.update(x.node for x in node.inputs if x.node in active)
        return reached

    def _find_folded(self) -> set[Node]:
        """Returns constants, dimension sizes, and arithmetic on them."""
        folded: set[Node] = set()
        for node in self.model.graph.nodes:
            title = op_key(node)
            is_source = isinstance(node.op, ConstantOp) or title in ("constant", "size", "shape")
            is_derived = bool(node.inputs) and all(x.node in folded for x in node.inputs)
            makes_tensor = title in ("arange", "range", "full", "constantofshape", "uniform", "normal")
            makes_tensor &= node.op.kind != "onnx"  # exporters build positions and fills in many small steps
            is_derived &= not isinstance(node.op, Port) and node not in self.model.bodies.regions
            if node not in self._output_nodes and (is_source or (is_derived and not makes_tensor)):
                folded.add(node)
        return folded

    def _find_weights(self) -> set[Node]:
        """Returns the parameters of layers and their transposes, but no free parameter such as `b` in `x + b`."""
        model, graph = self.model, self.model.graph
        candidates = set(model.parameters)
        for node in graph.nodes:
            sources = {x.node for x in node.inputs} - self.folded
            is_layout = family(node) == "shape" or op_key(node) == "dequantizelinear"
            if sources and sources <= candidates and is_layout and node not in self.folded:
                candidates.add(node)
        weights: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in candidates and node not in self._output_nodes:
                name = graph.names[node]
                has_role = graph.role(name) in (Role.WEIGHT, Role.BIAS, Role.STATISTIC)
                is_layer_input = all(
                    user in weights or user.op.kind == "onnx" or family(user) in HAS_WEIGHTS
                    for user in self._users[node]
                )
                if has_role or is_layer_input or re.search(r"[._](weight|bias|gamma|beta)$", name):
                    weights.add(node)
        return weights
