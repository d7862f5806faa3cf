"""`Table`: rows of text under a title, for the terminal and for the report."""

import math
from dataclasses import dataclass

from rich.cells import cell_len

from fei.terminal_text import encodable, printable


@dataclass(frozen=True)
class Table:
    """Cells of text. The first row is the header, and the first column names the rows."""

    title: str
    rows: list[list[str]]

    def __str__(self) -> str:
        rows = [[encodable(one_line(cell)) for cell in row] for row in self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = [self.title] if self.title else []
        for row in rows:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            cells = [row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]
            lines.append(("  " + "  ".join(cells)).rstrip())
        return "\n".join(lines)


def one_line(text: str) -> str:
    """Escape line breaks and control characters."""
    return printable(text).replace("\n", "\\n")


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a long text. Names often differ only at their ends."""
    end = (limit - 3) // 3
    return text if len(text) <= limit else f"{text[: limit - 3 - end]}...{text[-end:]}"


def number(value: float | None, digits: int = 4) -> str:
    """Format a figure. None is blank, and NaN, which marks an undefined one, is a dash."""
    if value is None or math.isnan(value):
        return "" if value is None else "-"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"
