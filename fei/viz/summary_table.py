"""`fei.summary`: a model as a table of layers, with totals."""

from __future__ import annotations

import html
import io
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fei.errors import abbreviate
from fei.graph.core import Node
from fei.graph.types import PartialShape
from fei.keywords import suggests_keywords
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns
from fei.runtime.parameter import Kind
from fei.viz.bodies import Parts, Port
from fei.viz.imported import Scope, imported_modules
from fei.viz.labels import format_count, single_line
from fei.viz.model_info import ModelInfo

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType

_HEADINGS = ("Layer", "Type", "Output", "Params", "Mult-adds")
_ALIGNMENTS: tuple[JustifyMethod, ...] = ("left", "left", "left", "right", "right")
_GAP = 2
_MAX_NAMES = 3


class LayerSummary(NamedTuple):
    """One row of a summary. `parameters` counts the trainable and frozen elements that no earlier layer uses."""

    name: str
    type: str
    shape: PartialShape | None
    parameters: int
    multiply_adds: int | None


class Summary:
    """The result of `fei.summary`. Print it, or read its attributes.

    Attributes:
        layers: One `LayerSummary` for each row.
        trainable: The number of trainable parameter elements.
        fixed: The number of frozen parameter elements.
        parameters: `trainable + fixed`.
        auxiliary: The number of elements of running statistics.
        multiply_adds: The multiply-adds of one forward pass at the given shapes, with an unknown batch size taken
            as 1. None if they depend on another unknown size. With a `cond` or a `while_loop`, it is the most that a
            pass can take.
        untrained: The reason why each frozen parameter or imported constant is not trained, by name.
    """

    def __init__(self, model: ModelInfo, lists_parameters: bool) -> None:
        self.layers: list[LayerSummary] = []
        self._rows: list[tuple[str, ...]] = []
        self._lists_parameters = lists_parameters
        graph, bodies = model.graph, model.bodies
        sizes = {node: model.size(node) or 0 for node in model.parameters}
        self._add_layers(model, sizes)

        totals = {kind: sum(size for node, size in sizes.items() if model.kinds[node] is kind) for kind in Kind}
        self.trainable, self.fixed, self.auxiliary = totals[Kind.GRADIENT], totals[Kind.FIXED], totals[Kind.AUXILIARY]
        self.parameters = self.trainable + self.fixed
        self.untrained = model.untrained
        self._trained = [graph.names[node] for node, kind in model.parameters.items() if kind is Kind.GRADIENT]
        self.multiply_adds = model.total_multiply_adds
        loops = (region for region in bodies.regions.values() if region.op.title in ("while_loop", "Loop"))
        self._has_open_loop = any(region.steps is None for region in loops)
        self._has_open_batch = any((layer.shape or ())[:1] == (None,) for layer in self.layers)

    def _add_layers(self, model: ModelInfo, sizes: Mapping[Node, int]) -> None:
        """Adds the rows of each layer, under the headings of its bodies or of its imported module."""
        graph = model.graph
        used = {x.node for node in graph.nodes for x in node.inputs}
        seen: set[Node] = set()
        modules = imported_modules(model, graph.nodes)
        module: Scope = ()
        around: Parts = ()
        for node in graph.nodes:
            if node in sizes and node in used:
                continue  # it is counted with the first layer that uses it
            if isinstance(node.op, Port) or (node.op.kind == "constant" and not node.outputs[0].name):
                continue
            parts = model.bodies.parts.get(node, ())
            if parts and node.op.title == "Constant":
                continue
            if node.inputs:  # an input or a constant that a function made is in no body, but does not end one
                self._add_headings(model, around, parts)
                around = parts
            # An imported tensor's name may not say where it is, so a heading names its module.
            name, path = graph.names[node], ".".join(modules.get(node, ()))
            is_grouped = bool(path) and not parts and not name.startswith("/") and path != name
            if is_grouped and modules[node] != module:
                self._rows.append((single_line(path) + ":", "", "", "", ""))
            module = modules.get(node, module)
            is_hidden = bool(modules) and node.op.kind == "constant"  # a file holds dozens of axes and sizes
            self._add_layer(model, node, sizes, seen, "  " * (len(parts) + is_grouped), is_hidden)

    def _add_layer(
        self, model: ModelInfo, node: Node, sizes: Mapping[Node, int], seen: set[Node], indent: str, is_hidden: bool
    ) -> None:
        """Adds a row for each output of a node, and for each parameter if those are listed. They are then `seen`."""
        graph, regions = model.graph, model.bodies.regions
        readers = [node, *(regions[node].ports if node in regions else ())]
        sources = dict.fromkeys([node, *(x.node for reader in readers for x in reader.inputs)])
        params = [param for param in sources if param in sizes]
        counted = [param for param in params if model.kinds[param] is not Kind.AUXILIARY]
        count = sum(sizes[param] for param in counted if param not in seen)
        macs = model.multiply_adds.get(node, 0)
        title = "input" if model.kinds.get(node) is Kind.PLACEHOLDER else node.op.title
        mark = "*" if any(model.kinds[param] is Kind.FIXED for param in counted) else ""
        text = f"{mark}{count:,}" if count else "tied" if seen.intersection(counted) else ""
        for symbol in node.outputs:
            name, cost = graph.name(symbol), "?" if macs is None else format_count(macs) if macs else ""
            self.layers.append(LayerSummary(name, title, model.shape(symbol), count, macs))
            if not is_hidden:
                shape = model.shape_text(symbol) or "?"
                self._rows.append((indent + single_line(name), single_line(title), shape, text, cost))
            count, macs, text = 0, 0, ""
        for param in params if self._lists_parameters else ():
            cell = "tied" if param in seen else f"{sizes[param]:,}"
            name, shape = single_line(graph.names[param]), model.shape_text(param.outputs[0])
            self._rows.append((f"{indent}  {name}", model.kinds[param].value, shape, cell, ""))
        seen.update(params)

    def _add_headings(self, model: ModelInfo, before: Parts, parts: Parts) -> None:
        """Adds a heading for each body that begins."""
        for depth, (region, name) in enumerate(parts):
            if parts[: depth + 1] != before[: depth + 1]:
                text = ", ".join(filter(None, [single_line(region.name), name]))
                self._rows.append((f"{'  ' * depth}{text}:", model.steps_text(region), "", "", ""))

    def _totals(self) -> list[tuple[str, str]]:
        if self.multiply_adds is None:
            mult_adds = "unknown until every length but the batch is given"
            mult_adds += ", and each loop has a limit" * self._has_open_loop
        else:
            mult_adds = format_count(self.multiply_adds) + (" for N = 1" if self._has_open_batch else "")
        split = f"{self.trainable:,} trainable, {self.fixed:,} fixed{' *' if self.fixed else ''}"
        totals = [("Parameters", f"{self.parameters:,} ({split})"), ("Auxiliary", f"{self.auxiliary:,}")]
        return [*totals[: 2 if self.auxiliary else 1], ("Multiply-adds", mult_adds), *self.training_notes()]

    def training_notes(self) -> list[tuple[str, str]]:
        """Returns (heading, text) pairs that say what is trained, what is not, and why. Empty if all is trained."""

        def listed(names: list[str]) -> str:
            return abbreviate([*map(single_line, names)], len(names) if self._lists_parameters else _MAX_NAMES)

        by_reason: dict[str, list[str]] = {}
        for name, reason in self.untrained.items():
            by_reason.setdefault(reason, []).append(name)
        notes = [("Not trained", f"{listed(names)} ({reason})") for reason, names in by_reason.items()]
        return notes and [("Trained", listed(self._trained) or "nothing"), *notes]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        from rich.cells import cell_len
        from rich.table import Table
        from rich.text import Text

        widths = [max(map(cell_len, column)) for column in zip(_HEADINGS, *self._rows, strict=True)]
        others = sum(widths[1:]) + _GAP * 4
        widths[0] = max(len(_HEADINGS[0]), min(widths[0], options.max_width - others))
        rule = ("-" if options.ascii_only else "─") * min(widths[0] + others, options.max_width)

        def block(rows: list[tuple[str, ...]], style: str = "") -> Table:
            table = Table.grid(padding=(0, _GAP, 0, 0))
            for width, align in zip(widths, _ALIGNMENTS, strict=True):
                table.add_column(width=width, justify=align, overflow="fold")
            for row in rows:
                table.add_row(*map(Text, row), style=style or ("dim" if row[1] in list(Kind) else ""))
            return table

        yield block([_HEADINGS], "bold")
        yield Text(rule, "dim")
        # Users copy names, so a name that overflows its column gets its own line instead of being truncated.
        for fits, rows in itertools.groupby(self._rows, lambda row: cell_len(row[0]) <= widths[0]):
            if fits:
                yield block(list(rows))
                continue
            for name, *rest in rows:
                yield Text(name, overflow="fold")
                if any(rest):
                    yield block([("", *rest)])
        yield Text(rule, "dim")
        for heading, text in self._totals():
            yield Text.assemble((f"{heading:<15}", "bold"), text)

    def __repr__(self) -> str:
        from rich.cells import cell_len
        from rich.console import Console

        width = max([80, *(cell_len(row[0]) for row in self._rows)])
        # Rich draws in ASCII for a file that is not Unicode, so that printing the text cannot fail.
        file = io.TextIOWrapper(io.BytesIO(), getattr(sys.stdout, "encoding", None) or "utf-8", "backslashreplace")
        Console(file=file, width=width, height=25, color_system=None, force_jupyter=False).print(self)
        file.seek(0)
        return "\n".join(line.rstrip() for line in file)

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cell = '<{0} style="text-align: {1}; white-space: pre">{2}</{0}>'
            cells = (cell.format(tag, align, html.escape(text)) for align, text in zip(_ALIGNMENTS, row, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self._rows)
        totals = "<br>".join(f"<b>{heading}</b> {html.escape(text)}" for heading, text in self._totals())
        return f"<table><thead>{line('th', _HEADINGS)}</thead><tbody>{body}</tbody></table><p>{totals}</p>"


@suggests_keywords
def summary(
    model: Any,
    *,
    data: InputShapes | None = None,
    labels: InputShapes | None = None,
    params: Mapping[str, Any] | None = None,
    fixed: Patterns = (),
    weights: bool = False,
) -> Summary:
    """Lists a model's layers with their output shapes, parameter counts and multiply-adds. It prints nothing.

    Args:
        model: A symbol, a mapping of symbols, a `Module` or an `Executor`.
        data: The inputs' shapes by name, as in `fei.bind`.
        labels: The labels' names or shapes, as in `fei.bind`.
        params: Parameter values by name, as in `fei.bind`, or their shapes as tuples.
        fixed: Name patterns of the frozen parameters, as in `fei.bind`.
        weights: Whether to list each parameter with its kind.

    Returns:
        A `Summary`.

    Example:
        >>> table = fei.summary(sym.fully_connected(sym.variable("x"), 10), data={"x": (None, 4)})
        >>> table.parameters, table.multiply_adds
        (50, 40)
    """
    return Summary(ModelInfo(model, data, labels, params, fixed, needs_shapes=True), weights)
