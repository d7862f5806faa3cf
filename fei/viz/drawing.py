"""`fei.draw`: converts a model to a Graphviz graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from fei.errors import FeiError
from fei.filesystem import PathLike
from fei.graph.core import Node, Symbol, require
from fei.keywords import suggests_keywords
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns, as_list
from fei.runtime.parameter import Kind
from fei.viz import style
from fei.viz.bodies import Port, Region
from fei.viz.diagram import HAS_WEIGHTS, Box, Diagram
from fei.viz.imported import Scope
from fei.viz.labels import family, format_count, key_attributes, op_key
from fei.viz.model_info import ModelInfo
from fei.viz.scopes import Depth

if TYPE_CHECKING:
    from fei.viz.rendering import Drawing

_INFIX = {"add": "+", "subtract": "−", "sub": "−", "multiply": "*", "mul": "*", "divide": "/", "div": "/"}
_INFIX |= {"power": "**", "pow": "**", "greater": ">", "less": "<", "equal": "=="}
# Laying out more boxes than this would stall a notebook cell that merely ends in a symbol.
_MAX_NOTEBOOK_BOXES = 400
# Graphviz places a hidden node wherever an edge crosses a row, which takes minutes if many edges are long. A large
# drawing therefore cuts the search short, and replaces its longest edges with notes.
_MAX_POLISHED_BOXES = 100
_QUICK_LAYOUT = {"mclimit": "0.1", "splines": "line"}
_MAX_EDGE_ROWS = 40


@suggests_keywords
def draw(
    model: Any,
    *,
    data: InputShapes | None = None,
    labels: InputShapes | None = None,
    params: Mapping[str, Any] | None = None,
    fixed: Patterns = (),
    path: PathLike | None = None,
    weights: bool = False,
    depth: Depth = "auto",
    expand: str | Iterable[str] = (),
    direction: Literal["TB", "LR"] = "TB",
    backward: bool = False,
) -> Drawing:
    """Draws a model's graph.

    Args:
        model: A symbol, a mapping of symbols, a `Module` or an `Executor`.
        data: The inputs' shapes by name, as in `fei.bind`.
        labels: The labels' names or shapes, as in `fei.bind`.
        params: Parameter values by name, as in `fei.bind`, or their shapes as tuples.
        fixed: Name patterns of the frozen parameters, as in `fei.bind`.
        path: A file to write, ending in .svg, .png, .pdf or .dot.
        weights: Whether to draw the layers' parameters, with a legend.
        depth: At 1, each outermost scope is one box. None expands all scopes, and "auto" as many as fit a page.
        expand: The names of further scopes to expand.
        direction: "TB" for top to bottom, or "LR" for left to right.
        backward: Whether to add the backward pass.

    Returns:
        A `graphviz.Digraph` that renders without an installed Graphviz.

    Example:
        >>> drawing = fei.draw(fei.zoo.mlp(sym.variable("x")), data={"x": (None, 784)}, path="mlp.dot")
        >>> "N×128" in drawing.source
        True
    """
    require(direction in ("TB", "LR"), f"direction must be 'TB' or 'LR', not {direction!r:.80}.")
    is_level = isinstance(depth, int) and not isinstance(depth, bool) and depth >= 1
    require(is_level or depth in ("auto", None), f"depth must be 1 or more, 'auto' or None, not {depth!r:.80}.")
    info = ModelInfo(model, data, labels, params, fixed, needs_shapes=False)
    diagram = Diagram(info, weights, depth, as_list(expand))
    drawing = _DotBuilder(diagram, direction, backward).build(has_legend=weights)
    if path is not None:
        drawing.write(path)
    return drawing


def notebook_svg(model: Any) -> str | None:
    """Returns a model's SVG for a notebook, or None if it is too large or invalid. The notebook then shows its repr."""
    try:
        diagram = Diagram(ModelInfo(model, None, None, None, (), needs_shapes=False), False, "auto", ())
        if len(diagram.boxes) > _MAX_NOTEBOOK_BOXES:
            return None
        return str(_DotBuilder(diagram, "TB", backward=False).build(has_legend=False).pipe("svg", encoding="utf-8"))
    except FeiError:
        return None


def _long_edges(boxes: list[Box], edges: list[tuple[Symbol, Box, Box]]) -> set[tuple[Box, Box]]:
    """Returns the edges that pass many rows. An input sits just above the first box that reads it."""
    rows = dict.fromkeys(boxes, 0)
    for _, source, target in edges:
        rows[target] = max(rows[target], rows[source] + 1)
    first: dict[Box, int] = {}
    for _, source, target in edges:
        first[source] = min(first.get(source, rows[target]), rows[target])
    return {
        (source, target)
        for _, source, target in edges
        if rows[target] - (rows[source] or first[source]) > _MAX_EDGE_ROWS
    }


class _DotBuilder:
    """Builds the Graphviz graph of a diagram."""

    def __init__(self, diagram: Diagram, direction: str, backward: bool) -> None:
        self.diagram, self.model, self.direction = diagram, diagram.model, direction
        self.primitives = self.model.primitives
        # Generated ids keep Graphviz from parsing a user's name as a port or a keyword.
        self.ids = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
        self.differentiated = diagram.differentiated() - diagram.weights if backward else set()
        # Graphviz bends an edge whose label would cross a cluster's border, so boxes are widened to fit the labels.
        longest = max((len(self.model.shape_text(symbol)) for symbol, _, _ in diagram.edges()), default=0)
        has_clusters = any(box.scope for box in diagram.boxes)
        self.width = f"{max(1.25, 0.16 * min(longest, 16) + 0.1 if has_clusters and direction == 'TB' else 0):.2f}"
        self.distances: dict[Node, int] = {}  # the longest path from a variable
        for node in self.model.graph.nodes:
            self.distances[node] = max((self.distances[x.node] + 1 for x in node.inputs), default=0)
        self.backward_boxes = {diagram.box_of[node] for node in self.differentiated}

    def build(self, has_legend: bool) -> Drawing:
        from fei.viz.rendering import Drawing  # here, so that importing Module does not load graphviz

        layout = {"rankdir": self.direction, "ranksep": "0.14", "label": style.caption(self.totals(), has_legend)}
        is_large = len(self.ids) > _MAX_POLISHED_BOXES
        if is_large:
            # nslimit is the number of iterations for each box, and an iteration visits every box.
            layout |= _QUICK_LAYOUT | {"nslimit": f"{min(0.2, 50_000 / len(self.ids) ** 2):.6f}"}
        graph = Drawing("model", graph_attr=style.GRAPH | layout, node_attr=style.NODE, edge_attr=style.EDGE)
        graph.attr(tooltip=" ")
        self.add_scope(graph, (), self.diagram.boxes)
        edges = list(self.diagram.edges())
        fanout = Counter(source for _, source, _ in edges)
        long_edges = _long_edges(self.diagram.boxes, edges) if is_large else set()
        for number, (symbol, source, target) in enumerate(edges):
            start, weight = self.ids[source], "1" if self.is_side_edge(symbol, target) else "8"
            if (source, target) in long_edges:
                start, text = f"from{number}", f"from {'.'.join([*source.scope, source.name])}"
                tooltip = style.tooltip(self.model.graph.name(symbol))
                graph.node(start, style.label("", [text]), shape="plain", tooltip=tooltip)
            # In a cluster that a skip connection passes, Graphviz bends an edge whose label has its own place.
            is_chain = weight == "8" and fanout[source] == 1 and source.scope == target.scope != ()
            is_chain &= source.nodes[0] not in self.model.bodies.feedback
            floats = {"labelfloat": "true"} if is_chain and self.direction == "TB" else {}
            is_condition = not target.collapsed and (symbol, target.nodes[0]) in self.model.bodies.conditions
            label = "  condition " if is_condition else self.edge_label(symbol)
            graph.edge(start, self.ids[target], label, weight=weight, **floats)
        for source, port in self.diagram.feedback():  # reversed, so that the layout sees no cycle
            graph.edge(self.ids[port], self.ids[source], "  next ", weight="0", **style.FEEDBACK)
        reverse = {"dir": "back", "color": style.BACKWARD, "fontcolor": style.BACKWARD}
        for symbol, source, target in self.diagram.edges(self.differentiated):
            graph.edge(f"d{self.ids[source]}", f"d{self.ids[target]}", self.edge_label(symbol), weight="4", **reverse)
        roots = self.diagram.backward_roots()
        for number, (name, symbol) in enumerate(self.model.outputs.items()):
            output_id, box = f"output{number}", self.diagram.box_of[symbol.node]
            label = style.label(name, ["output"] * (name != "output" and name == self.model.graph.name(symbol)))
            graph.node(output_id, label, margin="0.14,0.05", **style.box_style("placeholder"))
            graph.edge(self.ids[box], output_id, self.edge_label(symbol), weight="8")
            if name in roots and symbol.node in self.differentiated:
                graph.edge(f"d{self.ids[box]}", output_id, self.edge_label(symbol), **reverse)
        return graph

    def is_side_edge(self, symbol: Symbol, target: Box) -> bool:
        """Whether an edge carries a weight or a skip connection. Those bend, to keep the main path straight."""
        diagram = self.diagram
        inputs = {x.node for node in target.nodes for x in node.inputs}
        sources = [node for node in inputs if diagram.box_of.get(node, target) is not target]
        main = max(sources, key=lambda node: (node not in diagram.weights, self.distances[node], node.serial))
        return symbol.node is not main

    def edge_label(self, symbol: Symbol) -> str:
        return f"  {text} " if (text := self.model.shape_text(symbol)) else " "

    def add_scope(self, graph: Any, scope: Scope, boxes: list[Box]) -> None:
        """Adds the boxes of a scope, and a cluster for each scope inside it."""
        inner: dict[Scope, list[Box]] = {}
        for box in boxes:
            if box.scope == scope:
                self.add_box(graph, box)
            else:
                inner.setdefault(box.scope[: len(scope) + 1], []).append(box)
        for child, members in inner.items():
            cluster = type(graph)(f"cluster{len(child)}_{self.ids[members[0]]}")
            cluster.attr(label=f"<<B>{style.escape(child[-1])}</B>>", tooltip=style.tooltip(".".join(child)))
            cluster.attr(style="rounded,filled", fillcolor=style.CLUSTER_FILLS[len(scope) % 2], color="#cbd2d9")
            cluster.attr(labeljust="l", labelloc="t", margin="7", penwidth="0.8")
            if region := self.diagram.regions.get(child):
                label = f"<<B>{style.escape(child[-1])}</B>  {self.region_text(region, child[-1])}>"
                cluster.attr(label=label, color=style.COLOURS["control"][1], penwidth="1.4")
            self.add_scope(cluster, child, members)
            graph.subgraph(cluster)

    def add_box(self, graph: Any, box: Box) -> None:
        model, node, box_id = self.model, box.nodes[0], self.ids[box]
        parameters = self.diagram.parameters(box)
        kinds = {model.kinds[param] for param in parameters} - {Kind.AUXILIARY}
        heading, tooltip = box.name, model.graph.names[node]
        if box.collapsed:
            tooltip = ", ".join(map(".".join, box.collapsed))
            category, details = self.describe_scope(box, self.parameter_count(parameters))
        elif node in model.kinds:
            category, kinds = model.kinds[node].value, set()
            is_free = node in model.parameters and node not in self.diagram.weights
            details = [f"{'trainable' if category == 'gradient' else category} parameter"] if is_free else []
        elif isinstance(node.op, Port) or node in model.bodies.regions:
            starts = [x for x in node.inputs if x.node in self.diagram.folded and model.shape(x) == ()]
            category = "control"
            details = [f"from {self.constant_text(x)}" for x in starts if node in model.bodies.feedback]
        else:
            category, details = family(node), self.details(node, box.name)
        if Kind.FIXED in kinds:
            details.append("partly frozen" if Kind.GRADIENT in kinds else "frozen")
        is_small = not box.collapsed and node in self.diagram.weights
        size_attrs = {"margin": "0.06,0.03"} if is_small else {"margin": "0.12,0.045", "width": self.width}
        attrs = {"tooltip": style.tooltip(tooltip), **size_attrs}
        text = style.label(heading, details, 8 if is_small else 10)
        graph.node(box_id, text, **attrs, **style.box_style(category, Kind.FIXED in kinds))
        if box in self.backward_boxes:
            trained = [model.graph.names[param] for param in parameters if model.kinds[param] is Kind.GRADIENT]
            short = ", ".join(f"∂{name.rpartition('.')[2]}" for name in trained)
            details = [] if node in model.kinds else [short if len(trained) < 4 else f"{len(trained)} gradients"]
            with graph.subgraph(graph_attr={"rank": "same"}) as pair:
                pair.node(box_id)
                pair.node(f"d{box_id}", style.label(f"∂ {heading}", details), **attrs, **style.box_style("backward"))
            graph.edge(box_id, f"d{box_id}", style="invis")  # keeps the backward pass on one side

    def describe_scope(self, box: Box, size: int | None) -> tuple[str, list[str]]:
        """Returns the colour and the text of collapsed scopes with `size` parameters."""
        layers = [node for node in box.nodes if node not in self.diagram.weights and not isinstance(node.op, Port)]
        times = f"{len(box.collapsed)} × " * (len(box.collapsed) > 1)
        text = f"{times}{len(layers) // len(box.collapsed)} layers"
        details = [text + (f", {format_count(size)} parameters" if size else "")]
        if region := self.diagram.regions.get(box.collapsed[0]):
            return "control", [self.region_text(region, box.name), *details]
        modules = {self.diagram.modules.get(node) for node in layers}
        if None in modules or len(modules) > 1:
            return "scope", details
        # An imported module with none inside it is described by its operators.
        main = [node for node in layers if family(node) in HAS_WEIGHTS]
        if len(main) == 1 and len(layers) <= 3:
            others = [node.op.title for node in layers if node is not main[0]]
            return family(main[0]), [", ".join([*self.details(main[0], ""), *others])]
        counts = Counter(node.op.title for node in layers if family(node) != "shape")
        titles = sorted(counts, key=lambda title: (all(node.op.title != title for node in main), -counts[title]))
        return "scope", [*details, ", ".join(titles[:3] + ["…"] * (len(titles) > 3))]

    def region_text(self, region: Region, name: str) -> str:
        """Returns a loop's or a conditional's operator, unless its name shows it, and its number of steps."""
        title = "" if name.rstrip("#0123456789") == region.op.title else region.op.title
        return ", ".join(filter(None, [title, self.model.steps_text(region)]))

    def details(self, node: Node, name: str) -> list[str]:
        """Returns a box's text: the layer's type unless its name shows it, its attributes and its constant inputs."""
        texts = key_attributes(node, self.primitives.get(node, ()), self.model.shape(node.outputs[0]))
        constants = {x: self.constant_text(x) for x in node.inputs if x.node in self.diagram.folded}
        if constants and len(node.inputs) == 2 and (sign := _INFIX.get(op_key(node))):
            texts.append(f" {sign} ".join(constants.get(x, "x") or "size" for x in node.inputs))
        elif family(node) != "shape":  # the outgoing edge already shows the new shape
            texts += filter(None, (constants.get(x) for x in node.inputs))
        title = "" if name.rstrip("0123456789").rpartition(".")[2] == node.op.title else node.op.title
        lines = [title, ", ".join(texts)]
        return lines if sum(map(len, lines)) > 26 else [" ".join(lines).strip()]

    def constant_text(self, symbol: Symbol) -> str:
        if (typed := self.model.traced.get(symbol)) is None:
            return ""
        if typed.value is None or typed.value.size > 4 or typed.ndim > 1:
            return f"constant {self.model.shape_text(symbol)}"
        values = typed.value.ravel().tolist()
        text = ", ".join(f"{x:.4g}" if isinstance(x, float) else self.model.dim_text(x) for x in values)
        return f"[{text}]" if typed.ndim else text

    def parameter_count(self, parameters: Iterable[Node]) -> int | None:
        sizes = [self.model.size(param) for param in parameters if self.model.kinds[param] is not Kind.AUXILIARY]
        return None if None in sizes else sum(filter(None, sizes))

    def totals(self) -> str:
        count = self.parameter_count(self.model.parameters)
        mult_adds = self.model.is_traced and self.model.total_multiply_adds
        texts = [f"{count:,} parameter{'s' * (count > 1)}"] if count else []
        return ", ".join([*texts, f"{format_count(mult_adds)} multiply-adds"] if mult_adds else texts)
