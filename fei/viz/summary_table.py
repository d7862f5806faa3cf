"""A model as a table of layers, with totals."""

from __future__ import annotations

import html
import io
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fei.graph.core import Node
from fei.graph.types import PartialShape
from fei.runtime.inputs import InputShapes
from fei.runtime.name_patterns import Patterns
from fei.runtime.parameter import Kind
from fei.viz.flops import multiply_adds
from fei.viz.labels import one_line, rounded
from fei.viz.model_info import Model

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType

_HEADINGS = ("Layer", "Type", "Output", "Params", "Mult-adds")
_SIDES = ("left", "left", "left", "right", "right")
_GAP = 2
_NAMES_SHOWN = 3


class Layer(NamedTuple):
    """One row. `parameters` counts the trainable and fixed numbers that no earlier layer uses."""

    name: str
    type: str
    shape: PartialShape | None
    parameters: int
    multiply_adds: int | None


class Summary:
    """What `fei.summary` gives. Print it, or read its `layers` and its totals.

    `parameters` is `trainable` plus `fixed`; running statistics are `auxiliary`. `multiply_adds` is for the shapes
    given, with an unknown batch taken as one row. It is None if it depends on any other unknown length.
    `untrained` says why each fixed parameter, and each constant of an imported file, does not train.
    """

    def __init__(self, model: Model, lists_parameters: bool) -> None:
        self.layers: list[Layer] = []
        self._rows: list[tuple[str, ...]] = []
        graph, primitives = model.graph, model.primitives()
        sizes = {node: model.size(node) or 0 for node in model.parameters}
        used = {each.node for node in graph.nodes for each in node.inputs}
        seen: set[Node] = set()
        for node in graph.nodes:
            if node in sizes and node in used:
                continue  # it is counted with the first layer that uses it
            if node.op.kind == "constant" and not node.outputs[0].name:
                continue
            own = [each for each in dict.fromkeys([node, *(x.node for x in node.inputs)]) if each in sizes]
            counted = [each for each in own if model.kinds[each] is not Kind.AUXILIARY]
            count = sum(sizes[each] for each in counted if each not in seen)
            work = multiply_adds(primitives.get(node, ()))
            title = "input" if model.kinds.get(node) is Kind.PLACEHOLDER else node.op.title
            mark = "*" if any(model.kinds[each] is Kind.FIXED for each in counted) else ""
            text = f"{mark}{count:,}" if count else "tied" if seen.intersection(counted) else ""
            for symbol in node.outputs:
                name, figures = graph.name(symbol), (text, "?" if work is None else rounded(work) if work else "")
                self.layers.append(Layer(name, title, model.shape(symbol), count, work))
                self._rows.append((one_line(name), one_line(title), model.shape_text(symbol) or "?", *figures))
                count, work, text = 0, 0, ""
            for each in own if lists_parameters else ():
                figure = "tied" if each in seen else f"{sizes[each]:,}"
                name, shape = one_line(graph.names[each]), model.shape_text(each.outputs[0])
                self._rows.append((f"  {name}", model.kinds[each].value, shape, figure, ""))
            seen.update(own)

        self.trainable, self.fixed, self.auxiliary = (
            sum(size for node, size in sizes.items() if model.kinds[node] is kind)
            for kind in (Kind.GRADIENT, Kind.FIXED, Kind.AUXILIARY)
        )
        self.parameters = self.trainable + self.fixed
        self.untrained = model.untrained
        self._trained = [graph.names[node] for node, kind in model.parameters.items() if kind is Kind.GRADIENT]
        self._lists_parameters = lists_parameters
        works = [layer.multiply_adds for layer in self.layers]
        self.multiply_adds = None if None in works else sum(filter(None, works))
        self._has_open_batch = any((layer.shape or ())[:1] == (None,) for layer in self.layers)

    def _totals(self) -> list[tuple[str, str]]:
        if self.multiply_adds is None:
            work = "unknown until every length but the batch is given"
        else:
            work = rounded(self.multiply_adds) + (" for N = 1" if self._has_open_batch else "")
        split = f"{self.trainable:,} trainable, {self.fixed:,} fixed{' *' if self.fixed else ''}"
        totals = [("Parameters", f"{self.parameters:,} ({split})"), ("Auxiliary", f"{self.auxiliary:,}")]
        return [*totals[: 2 if self.auxiliary else 1], ("Multiply-adds", work), *self.training_notes()]

    def training_notes(self) -> list[tuple[str, str]]:
        """Headings and text that say what trains, what does not, and why. There are none if everything trains."""

        def listed(names: list[str]) -> str:
            shown = names if self._lists_parameters else names[:_NAMES_SHOWN]
            return ", ".join(map(one_line, shown)) + f" and {len(names) - len(shown)} more" * (shown != names)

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
            for width, is_figure in zip(widths, (side == "right" for side in _SIDES), strict=True):
                table.add_column(width=width, justify="right" if is_figure else "left", overflow="fold")
            for row in rows:
                table.add_row(*map(Text, row), style=style or ("dim" if row[1] in list(Kind) else ""))
            return table

        yield block([_HEADINGS], "bold")
        yield Text(rule, "dim")
        # Users copy names, so one that is too long for its column gets a line of its own instead of being cut.
        for fits, rows in itertools.groupby(self._rows, lambda row: cell_len(row[0]) <= widths[0]):
            if fits:
                yield block(list(rows))
                continue
            for name, *rest in rows:
                yield Text(name, overflow="fold")
                yield block([("", *rest)])
        yield Text(rule, "dim")
        for heading, text in self._totals():
            yield Text.assemble((f"{heading:<15}", "bold"), text)

    def __repr__(self) -> str:
        from rich.cells import cell_len
        from rich.console import Console

        width = max(80, *(cell_len(row[0]) for row in self._rows)) if self._rows else 80
        # Rich draws in ASCII for a file that is not Unicode, so that printing the text cannot fail.
        file = io.TextIOWrapper(io.BytesIO(), getattr(sys.stdout, "encoding", None) or "utf-8", "backslashreplace")
        Console(file=file, width=width, height=25, color_system=None, force_jupyter=False).print(self)
        file.seek(0)
        return "\n".join(line.rstrip() for line in file)

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cells = (
                f'<{tag} style="text-align: {side}; white-space: pre">{html.escape(text)}</{tag}>'
                for side, text in zip(_SIDES, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self._rows)
        totals = "<br>".join(f"<b>{heading}</b> {html.escape(text)}" for heading, text in self._totals())
        return f"<table><thead>{line('th', _HEADINGS)}</thead><tbody>{body}</tbody></table><p>{totals}</p>"


def summary(
    model: Any,
    *,
    data: InputShapes | None = None,
    labels: InputShapes | None = None,
    params: Mapping[str, Any] | None = None,
    fixed: Patterns = (),
    weights: bool = False,
) -> Summary:
    """The layers of a symbol, a mapping of symbols, a Module or an Executor, with their shapes, sizes and work.

    It prints nothing itself. `data`, `labels`, `params` and `fixed` are as in `fei.bind`, and `params` may also
    give shapes, as tuples. `weights` lists each parameter with its kind.
    """
    return Summary(Model(model, data, labels, params, fixed, needs_shapes=True), weights)
