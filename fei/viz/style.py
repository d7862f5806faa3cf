"""Colours, fonts, and labels in which a user's text stays text."""

import html
from collections.abc import Iterable

from fei.viz.labels import one_line

FONT = "Helvetica"
INK, SOFT_INK, LINE, BACKWARD = "#1f2933", "#52606d", "#7b8794", "#b5524b"
CLUSTER_FILLS = ("#f7f8fa", "#ffffff")  # by turns, as scopes nest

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
    "backward": ("#fdf3f2", BACKWARD),
    "placeholder": ("#ffffff", SOFT_INK),
    "gradient": ("#ffe2b0", "#c98a1e"),
    "fixed": ("#d5dae0", "#6b7785"),
    "auxiliary": ("#e3f1c6", "#82a33a"),
}
_WRAP = 40

GRAPH = {"fontname": FONT, "fontsize": "9", "fontcolor": SOFT_INK, "nodesep": "0.28", "pad": "0.15"}
NODE = {"fontname": FONT, "fontsize": "10", "fontcolor": INK, "shape": "box", "height": "0.1", "penwidth": "0.9"}
EDGE = {"fontname": FONT, "fontsize": "8", "fontcolor": SOFT_INK, "color": LINE, "arrowsize": "0.55", "penwidth": "0.9"}


def escaped(text: str) -> str:
    """Text for a label. Graphviz reads backslashes there, and trips over a lone "]"."""
    return html.escape(one_line(text)).replace("\\", "\\\\").replace("]", "&#93;")


def tooltip(text: str) -> str:
    """Graphviz reads a tooltip's backslashes twice."""
    return escaped(one_line(text).replace("\\", "\\\\"))


def label(heading: str, details: Iterable[str] = (), size: int = 10) -> str:
    """A bold line above smaller ones. Long lines wrap."""
    rows = [f'<FONT POINT-SIZE="{size}"><B>{each}</B></FONT>' for each in _wrapped(heading)]
    rows += [f'<FONT POINT-SIZE="8" COLOR="{SOFT_INK}">{x}</FONT>' for text in details for x in _wrapped(text)]
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{cells}</TABLE>>'


def _wrapped(text: str) -> list[str]:
    lines = []
    while len(text) > _WRAP:
        end = max(text.rfind(mark, _WRAP // 2, _WRAP) for mark in " ./_") + 1 or _WRAP
        lines.append(text[:end])
        text = text[end:]
    return [escaped(line) for line in [*lines, text] if line]


def painted(sort: str, is_frozen: bool = False) -> dict[str, str]:
    """The attributes of a box."""
    fill, outline = COLOURS[sort]
    corners = "" if sort in ("gradient", "fixed", "auxiliary") else ",rounded"
    return {"fillcolor": fill, "color": outline, "style": "filled" + corners + ",dashed" * is_frozen}


def caption(text: str, has_legend: bool) -> str:
    """What goes under a drawing: the totals, and the colour of each kind of variable."""
    rows = []
    if has_legend:
        swatch = '<TD BORDER="1" BGCOLOR="{}" COLOR="{}" CELLPADDING="3">{}</TD>'
        kinds = ("placeholder", "gradient", "fixed", "auxiliary")
        rows.append("".join(swatch.format(*COLOURS[kind], kind) for kind in kinds))
    if text:
        rows.append(f'<TD COLSPAN="4">{escaped(text)}</TD>')
    body = "".join(f"<TR>{row}</TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="5">{body}</TABLE>>' if rows else ""
