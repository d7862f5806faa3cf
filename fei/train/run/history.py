"""`History`: the metric values of a run, for each epoch."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fei.errors import BadArgument, DataError, warn
from fei.filesystem import PathLike, cannot_write, write_text
from fei.terminal_text import encodable, printable
from fei.train.run.plot import Floats, draw
from fei.train.run.run_dir import METRICS

if TYPE_CHECKING:
    from rich.table import Table

# Writing the whole history after every epoch would take time quadratic in the number of epochs.
RECENT_EPOCHS = 200  # the length of the history in the checkpoints of an unfinished run
_SECONDS_PER_POINT = 2e-4  # minimum time between two plots, per plotted epoch. Plotting takes far less.


class History(list[dict[str, float]]):
    """A list with one dict of metric values per epoch. It prints as a table, in a terminal and in a notebook.

    Example:
        >>> print(fei.History([{"epoch": 1, "train_loss": 0.5}, {"epoch": 2, "train_loss": 0.25}]))
        epoch  train_loss
            1         0.5
            2        0.25
    """

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Reads the history from `path`, a run's folder or its metrics.jsonl. The run may still be in progress."""
        file = Path(path).expanduser()
        file = file / METRICS if file.is_dir() else file
        try:
            lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        except OSError as error:
            raise DataError(f"cannot read a history from {file}: {error.strerror}. Give a run's folder.") from None
        history = cls()
        for number, line in enumerate(lines, 1):
            if (record := _record(line)) is not None:
                history.append({name: math.nan if value is None else value for name, value in record.items()})
            elif line.strip() and not (number == len(lines) and line.startswith("{")):  # the last may be half written
                raise DataError(f"line {number} of {file} is not a JSON object of scores: {line!r:.80}.")
        return history

    def plot(self, path: PathLike) -> None:
        """Draws the curves to the SVG file `path`: one panel per metric, with training and validation together."""
        file = Path(path).expanduser()
        if file.suffix.lower() != ".svg":
            raise BadArgument(f"curves are drawn as SVG, so the file's name must end in .svg, unlike {file}.")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise cannot_write(file, error) from None
        write_text(file, draw(*self._curves()))

    def _curves(self) -> tuple[Floats, dict[str, Floats]]:
        """The epochs, and the values of each metric that is a number."""
        epochs = np.array([record.get("epoch", number) for number, record in enumerate(self, 1)], np.float64)
        columns = {str(name): self._column(name) for name in self._names() if name != "epoch"}
        return epochs, {name: y for name, y in columns.items() if y is not None}

    def __str__(self) -> str:
        rows = [list(map(encodable, row)) for row in self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows) or "no epochs yet"

    def __rich__(self) -> "Table":
        from rich import box
        from rich.table import Column, Table
        from rich.text import Text

        names, *rows = self._cells()
        table = Table(*[Column(Text(name), justify="right", overflow="fold") for name in names], box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(Text, row))
        return table

    def _repr_html_(self) -> str:
        def line(cells: list[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        names, *rows = self._cells()
        return f"<table><thead>{line(names, 'th')}</thead><tbody>{''.join(line(x, 'td') for x in rows)}</tbody></table>"

    def _names(self) -> list[str]:
        return list({name: None for record in self for name in record})

    def _column(self, name: str) -> Floats | None:
        """One metric over all epochs, or None if a callback stored a value that is not a number."""
        try:
            return np.array([record.get(name) for record in self], np.float64).reshape(len(self))
        except (TypeError, ValueError):
            return None

    def _cells(self) -> list[list[str]]:
        """The text of the table's cells, with the header row first."""
        names = self._names()
        rows: list[list[Any]] = [names, *([record.get(name, "") for name in names] for record in self)]
        return [[_cell(value) for value in row] for row in rows]


def with_earlier(recent: list[dict[str, float]], count: int, folder: Path) -> list[dict[str, float]]:
    """Prepends to a checkpoint's `recent` history the `count` earlier epochs, read from metrics.jsonl."""
    if not count:
        return recent
    with contextlib.suppress(DataError):
        logged = History.read(folder)
        if len(logged) > count and logged[count].get("train_loss") == recent[0].get("train_loss"):
            return [*logged[:count], *recent]
    message = f"{folder / METRICS} lacks this run's first {count} epochs, so the history has no scores for them."
    warn(message)
    lost: list[dict[str, float]] = [{"epoch": number} for number in range(1, count + 1)]
    return lost + recent


@contextlib.contextmanager
def plotting(history: History, folder: Path | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each epoch, which redraws curves.svg if due. It is always redrawn on exit."""
    drawn, drawn_at = 0, -math.inf

    def redraw(is_last: bool = False) -> None:
        nonlocal drawn, drawn_at
        is_due = len(history) <= RECENT_EPOCHS or time.monotonic() - drawn_at >= len(history) * _SECONDS_PER_POINT
        if folder and (is_last or is_due) and len(history) != drawn:
            history.plot(folder / "curves.svg")
            drawn, drawn_at = len(history), time.monotonic()

    try:
        yield redraw
    finally:
        redraw(is_last=True)


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float | np.floating) else printable(str(value)).replace("\n", "\\n")


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None
