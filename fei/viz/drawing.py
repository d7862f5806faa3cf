"""Turns a model into a Graphviz graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from fei.errors import FeiError
from fei.filesystem import PathLike
from fei.graph.core import Node, Symbol, require
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns, as_list
from fei.runtime.parameter import Kind
from fei.viz import style
from fei.viz.diagram import Box, Diagram
from fei.viz.flops import multiply_adds
from fei.viz.labels import family, key_settings, plain_title, rounded
from fei.viz.model_info import Model
from fei.viz.scopes import Depth, Scope

if TYPE_CHECKING:
    from fei.viz.rendering import Drawing

_SIGNS = {"add": "+", "subtract": "−", "sub": "−", "multiply": "*", "mul": "*", "divide": "/", "div": "/"}
_SIGNS |= {"power": "**", "pow": "**", "greater": ">", "less": "<", "equal": "=="}
# Laying out more boxes than this would stall a notebook cell that merely ends in a symbol.
_NOTEBOOK_LIMIT = 400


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
    """Draw a symbol, a mapping of symbols, a Module or an Executor, as a `graphviz.Digraph`.

    `path` ends in .svg, .png, .pdf or .dot. `data`, `labels`, `params` and `fixed` are as in `fei.bind`, and `params`
    may also give shapes, as tuples. At `depth=1` each outermost scope is one box, None opens all scopes, and "auto"
    opens as many as fit a page. `expand` names scopes to open as well. `backward` adds the gradients' way back.
    """
    require(direction in ("TB", "LR"), f"direction must be 'TB' or 'LR', not {direction!r:.80}.")
    is_level = isinstance(depth, int) and not isinstance(depth, bool) and depth >= 1
    require(is_level or depth in ("auto", None), f"depth must be 1 or more, 'auto' or None, not {depth!r:.80}.")
    diagram = Diagram(Model(model, data, labels, params, fixed, needs_shapes=False), weights, depth, as_list(expand))
    drawing = _Painter(diagram, direction, backward).paint(has_legend=weights)
    if path is not None:
        drawing.write(path)
    return drawing


def notebook_svg(model: Any) -> str | None:
    """A model's picture for a notebook, or None if it cannot be drawn at once, which leaves its repr."""
    try:
        diagram = Diagram(Model(model, None, None, None, (), needs_shapes=False), False, "auto", ())
        if len(diagram.boxes) > _NOTEBOOK_LIMIT:
            return None
        return str(_Painter(diagram, "TB", backward=False).paint(has_legend=False).pipe("svg", encoding="utf-8"))
    except FeiError:
        return None


class _Painter:
    def __init__(self, diagram: Diagram, direction: str, backward: bool) -> None:
        self.diagram, self.model, self.direction = diagram, diagram.model, direction
        self.primitives = self.model.primitives()
        # Ids are made up, so that no name is ever read as a port or a keyword.
        self.ids = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
        self.differentiated = diagram.differentiated() - diagram.weights if backward else set()
        # Arrows have their shapes beside them, and a cluster bends any arrow whose text would stick out of it.
        longest = max(map(len, map(self.model.shape_text, (each for each, _, _ in diagram.arrows()))), default=0)
        has_clusters = any(box.scope for box in diagram.boxes)
        self.width = f"{max(1.25, 0.16 * min(longest, 16) + 0.1 if has_clusters and direction == 'TB' else 0):.2f}"
        self.distances: dict[Node, int] = {}  # the longest way from a variable
        for node in self.model.graph.nodes:
            self.distances[node] = max((self.distances[each.node] + 1 for each in node.inputs), default=0)
        self.mirrored = {diagram.box_of[node] for node in self.differentiated}

    def paint(self, has_legend: bool) -> Drawing:
        from fei.viz.rendering import Drawing

        layout = {"rankdir": self.direction, "ranksep": "0.14", "label": style.caption(self.totals(), has_legend)}
        graph = Drawing("model", graph_attr=style.GRAPH | layout, node_attr=style.NODE, edge_attr=style.EDGE)
        graph.attr(tooltip=" ")
        self.fill(graph, (), self.diagram.boxes)
        for symbol, source, target in self.diagram.arrows():
            pull = "1" if self.is_aside(symbol, target) else "8"
            graph.edge(self.ids[source], self.ids[target], self.arrow_label(symbol), weight=pull)
        back = {"dir": "back", "color": style.BACKWARD, "fontcolor": style.BACKWARD}
        for symbol, source, target in self.diagram.arrows(self.differentiated):
            graph.edge(f"d{self.ids[source]}", f"d{self.ids[target]}", self.arrow_label(symbol), weight="4", **back)
        heads = self.diagram.heads()
        for number, (name, symbol) in enumerate(self.model.outputs.items()):
            end, box = f"output{number}", self.diagram.box_of[symbol.node]
            graph.node(
                end,
                style.label(name, ["output"] * (name != "output" and name == self.model.graph.name(symbol))),
                margin="0.14,0.05",
                **style.painted("placeholder"),
                **{"class": "box"},
            )
            graph.edge(self.ids[box], end, self.arrow_label(symbol), weight="8")
            if name in heads and symbol.node in self.differentiated:
                graph.edge(f"d{self.ids[box]}", end, self.arrow_label(symbol), **back)
        return graph

    def is_aside(self, symbol: Symbol, target: Box) -> bool:
        """Whether an arrow brings a weight or a shortcut, and so should bend to keep the main path straight."""
        diagram = self.diagram
        sources = {
            x.node for node in target.nodes for x in node.inputs if diagram.box_of.get(x.node, target) is not target
        }
        main = max(sources, key=lambda node: (node not in diagram.weights, self.distances[node], node.serial))
        return symbol.node is not main

    def arrow_label(self, symbol: Symbol) -> str:
        text = self.model.shape_text(symbol)
        return f"  {text} " if text else " "

    def fill(self, graph: Any, scope: Scope, boxes: list[Box]) -> None:
        """Add the boxes of a scope, and a cluster for each scope inside it."""
        inner: dict[Scope, list[Box]] = {}
        for box in boxes:
            if box.scope != scope:
                inner.setdefault(box.scope[: len(scope) + 1], []).append(box)
                continue
            self.add_box(graph, box)
        for each, members in inner.items():
            cluster = type(graph)(f"cluster{len(each)}_{self.ids[members[0]]}")
            cluster.attr(label=f"<<B>{style.escaped(each[-1])}</B>>", tooltip=style.tooltip(".".join(each)))
            cluster.attr(style="rounded,filled", fillcolor=style.CLUSTER_FILLS[len(scope) % 2], color="#cbd2d9")
            cluster.attr(labeljust="l", labelloc="t", margin="7", penwidth="0.8")
            self.fill(cluster, each, members)
            graph.subgraph(cluster)

    def add_box(self, graph: Any, box: Box) -> None:
        model, node, own = self.model, box.nodes[0], self.ids[box]
        parameters = self.diagram.parameters(box)
        kinds = {model.kinds[each] for each in parameters} - {Kind.AUXILIARY}
        heading, tooltip = box.name, model.graph.names[node]
        if box.closed:
            sort, tooltip = "scope", ", ".join(map(".".join, box.closed))
            count = sum(each not in self.diagram.weights for each in box.nodes) // len(box.closed)
            size, times = self.count(parameters), f"{len(box.closed)} × " * (len(box.closed) > 1)
            details = [f"{times}{count} layers" + (f", {rounded(size)} parameters" if size else "")]
        elif node in model.kinds:
            sort, kinds = model.kinds[node].value, set()
            is_free = node in model.parameters and node not in self.diagram.weights
            details = [f"{'trainable' if sort == 'gradient' else sort} parameter"] if is_free else []
        else:
            sort, details = family(node), self.details(node, box.name)
        if Kind.FIXED in kinds:
            details.append("partly frozen" if Kind.GRADIENT in kinds else "frozen")
        is_small = not box.closed and node in self.diagram.weights
        size_attrs = {"margin": "0.06,0.03"} if is_small else {"margin": "0.12,0.045", "width": self.width}
        attrs = {"class": "box", "tooltip": style.tooltip(tooltip), **size_attrs}
        text = style.label(heading, details, 8 if is_small else 10)
        graph.node(own, text, **attrs, **style.painted(sort, Kind.FIXED in kinds))
        if box in self.mirrored:
            trained = [model.graph.names[each] for each in parameters if model.kinds[each] is Kind.GRADIENT]
            short = ", ".join(f"∂{name.rpartition('.')[2]}" for name in trained)
            details = [] if node in model.kinds else [short if len(trained) < 4 else f"{len(trained)} gradients"]
            with graph.subgraph(graph_attr={"rank": "same"}) as pair:
                pair.node(own)
                pair.node(f"d{own}", style.label(f"∂ {heading}", details), **attrs, **style.painted("backward"))
            graph.edge(own, f"d{own}", style="invis")  # keeps the way back on one side

    def details(self, node: Node, name: str) -> list[str]:
        """A layer's type, unless its name says it, then its settings and the constants that it takes."""
        texts = key_settings(node, self.primitives.get(node, ()), self.model.shape(node.outputs[0]))
        constants = {x: self.constant_text(x) for x in node.inputs if x.node in self.diagram.folded}
        if constants and len(node.inputs) == 2 and (sign := _SIGNS.get(plain_title(node))):
            texts.append(f" {sign} ".join(constants.get(x, "x") or "size" for x in node.inputs))
        elif family(node) != "shape":  # whose outgoing arrow says it all
            texts += filter(None, (constants.get(x) for x in node.inputs))
        title = "" if name.rstrip("0123456789").rpartition(".")[2] == node.op.title else node.op.title
        lines = [title, ", ".join(texts)]
        return lines if sum(map(len, lines)) > 26 else [" ".join(lines).strip()]

    def constant_text(self, symbol: Symbol) -> str:
        typed = self.model.traced.get(symbol)
        if typed is None:
            return ""
        if typed.value is None or typed.value.size > 4 or typed.ndim > 1:
            return f"constant {self.model.shape_text(symbol)}"
        values = typed.value.ravel().tolist()
        text = ", ".join(f"{x:.4g}" if isinstance(x, float) else self.model.dim_text(x) for x in values)
        return f"[{text}]" if typed.ndim else text

    def count(self, parameters: Iterable[Node]) -> int | None:
        sizes = [self.model.size(each) for each in parameters if self.model.kinds[each] is not Kind.AUXILIARY]
        return None if None in sizes else sum(filter(None, sizes))

    def totals(self) -> str:
        count = self.count(self.model.parameters)
        is_traced = all(node.outputs[0] in self.model.traced for node in self.model.graph.nodes)
        work = is_traced and multiply_adds(each for nodes in self.primitives.values() for each in nodes)
        texts = [count and f"{count:,} parameter{'s' * (count > 1)}", work and f"{rounded(work)} multiply-adds"]
        return ", ".join(text for text in texts if text)
