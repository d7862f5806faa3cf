"""Colours, fonts and escaped Graphviz labels."""

import html
from collections.abc import Iterable

from fei.viz.labels import single_line

FONT = "Helvetica"
INK, SOFT_INK, LINE, BACKWARD = "#1f2933", "#52606d", "#7b8794", "#b5524b"
LOOP = "#2f7d6d"
CLUSTER_FILLS = ("#f7f8fa", "#ffffff")  # alternating by nesting level

# A fill and an outline for each family of layers, and each kind of variable.
COLOURS = {
    "convolution": ("#d6e6f7", "#5b8fc7"),
    "dense": ("#dedcf5", "#8079c9"),
    "sequence": ("#f1dcef", "#b374ad"),
    "normalization": ("#dcefdc", "#6aa86f"),
    "pooling": ("#d3eeee", "#52a3a5"),
    "activation": ("#fdf0cf", "#d2a63e"),
    "arithmetic": ("#fbe3d0", "#d58f58"),
    "shape": ("#eef0f2", "#9aa5b1"),
    "loss": ("#f8d9d9", "#c96d6d"),
    "scope": ("#e3e9f2", "#62789a"),
    "control": ("#ffffff", LOOP),
    "backward": ("#fdf3f2", BACKWARD),
    "placeholder": ("#ffffff", SOFT_INK),
    "gradient": ("#ffe2b0", "#c98a1e"),
    "fixed": ("#d5dae0", "#6b7785"),
    "auxiliary": ("#e3f1c6", "#82a33a"),
}
_WRAP_COLUMNS = 40

GRAPH = {"fontname": FONT, "fontsize": "9", "fontcolor": SOFT_INK, "nodesep": "0.28", "pad": "0.15"}
NODE = {"fontname": FONT, "fontsize": "10", "fontcolor": INK, "shape": "box", "height": "0.1", "penwidth": "0.9"}
EDGE = {"fontname": FONT, "fontsize": "8", "fontcolor": SOFT_INK, "color": LINE, "arrowsize": "0.55", "penwidth": "0.9"}
FEEDBACK = {"dir": "back", "style": "dashed", "color": LOOP, "fontcolor": LOOP}


def escape(text: str) -> str:
    """Escapes text for an HTML-like label, where Graphviz interprets backslashes and fails on a lone "]"."""
    return html.escape(single_line(text)).replace("\\", "\\\\").replace("]", "&#93;")


def tooltip(text: str) -> str:
    """Escapes text for a tooltip, where Graphviz interprets backslashes twice."""
    return escape(single_line(text).replace("\\", "\\\\"))


def label(heading: str, details: Iterable[str] = (), size: int = 10) -> str:
    """Returns a box's label: a bold heading above smaller lines. Long lines wrap."""
    rows = [f'<FONT POINT-SIZE="{size}"><B>{line}</B></FONT>' for line in _wrap(heading)]
    rows += [f'<FONT POINT-SIZE="8" COLOR="{SOFT_INK}">{x}</FONT>' for text in details for x in _wrap(text)]
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{cells}</TABLE>>'


def _wrap(text: str) -> list[str]:
    lines = []
    while len(text) > _WRAP_COLUMNS:
        end = max(text.rfind(mark, _WRAP_COLUMNS // 2, _WRAP_COLUMNS) for mark in " ./_") + 1 or _WRAP_COLUMNS
        lines.append(text[:end])
        text = text[end:]
    return [escape(line) for line in [*lines, text] if line]


def box_style(category: str, is_frozen: bool = False) -> dict[str, str]:
    """Returns the Graphviz attributes of a box, for a key of `COLOURS`."""
    fill, outline = COLOURS[category]
    corners = "" if category in ("gradient", "fixed", "auxiliary") else ",rounded"
    return {"class": "box", "fillcolor": fill, "color": outline, "style": "filled" + corners + ",dashed" * is_frozen}


def caption(text: str, has_legend: bool) -> str:
    """Returns the label below a drawing: the totals, and optionally a legend of the variable kinds."""
    swatch = '<TD BORDER="1" BGCOLOR="{}" COLOR="{}" CELLPADDING="3">{}</TD>'
    kinds = ("placeholder", "gradient", "fixed", "auxiliary") if has_legend else ()
    legend = "".join(swatch.format(*COLOURS[kind], kind) for kind in kinds)
    totals = text and f'<TD COLSPAN="4">{escape(text)}</TD>'
    body = "".join(f"<TR>{row}</TR>" for row in (legend, totals) if row)
    return body and f'<<TABLE BORDER="0" CELLSPACING="5">{body}</TABLE>>'
