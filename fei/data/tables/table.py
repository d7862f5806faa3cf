"""`Table`: cells as text, with their line numbers for error messages."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.tables.text_column import TextColumn
from fei.data.validation import check_same_length
from fei.errors import DataError, suggest

Column = str | int  # a name, or a position from 0
Cells = NDArray[np.object_]

_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\u200b\u200e\u200f\ufeff")
_FULL_WIDTH_NUMBER = re.compile("[０-９．，＋－.,+-]+")


def name_key(name: str) -> str:
    """Normalize a column name for comparison, so that "Sepal Length" matches "sepal_length"."""
    return "".join(_normalize(name).removeprefix("# ").casefold().replace("_", " ").split())


def _normalize(text: str) -> str:
    if text.isascii():
        return text
    # NFKC is only for full-width digits: elsewhere it would turn 10² into 102.
    return unicodedata.normalize(
        "NFKC" if _FULL_WIDTH_NUMBER.fullmatch(text) else "NFC", text.translate(_INVISIBLE)
    ).strip()


@dataclass(frozen=True, eq=False)
class Table:
    """A parsed table: its header and raw cells, without title lines and empty rows."""

    origin: str
    header: list[str]
    columns: Sequence[Sequence[str]]
    lines: NDArray[np.intp]  # where each row starts in the file
    header_line: int | None = None
    separator: str = ","
    unit: str = "line"
    floats: frozenset[int] = frozenset()  # the columns that held floats and not text, so their mark is a point
    is_headerless: bool = False
    taken: NDArray[np.intp] | None = None  # the rows of `columns` that are in the table, if not all

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> Sequence[str]:
        """Return one column, as it was written."""
        cells = self.columns[position]
        if self.taken is None:
            return cells
        return list(map((list(cells) if 100 * len(self) > len(cells) else cells).__getitem__, self.taken.tolist()))

    def cells_of(self, positions: Iterable[int]) -> Cells:
        """Return these columns as an array of shape (rows, columns)."""
        return np.array([list(self.column(position)) for position in positions], object).T

    @functools.cached_property
    def cells(self) -> Cells:
        """The cells, of shape (rows, columns). They take several times the table's memory."""
        return self.cells_of(range(len(self.header)))

    @property
    def rows(self) -> list[list[str]]:
        """The cells, as a list of rows."""
        rows: list[list[str]] = self.cells.tolist()
        return rows

    @property
    def visible_separator(self) -> str | None:
        """The separator, or None for a data frame or a single column."""
        return self.separator if self.unit == "line" and len(self.header) > 1 else None

    def take(self, rows: NDArray[Any] | slice) -> "Table":
        """Return a table of only these rows."""
        taken = np.arange(len(self)) if self.taken is None else self.taken
        return replace(self, taken=taken[rows], lines=self.lines[rows])

    def texts(self, position: int) -> list[str]:
        """Return one column, stripped of surrounding spaces and Unicode-normalized."""
        return list(self.stripped(position))

    def stripped(self, position: int) -> TextColumn:
        """Return `texts(position)` in compact form."""
        column = TextColumn.of(self.column(position))
        if not all(map(str.isascii, column.symbols)):
            return TextColumn.of(map(_normalize, map(str.strip, column)))
        return TextColumn.of(map(str.strip, column)) if any(map(str.isspace, column.symbols)) else column

    def matches(self, name: str) -> list[int]:
        """Return the positions of the columns with this name. Exact matches take precedence over normalized ones."""
        loose = self._positions.get(name_key(name), [])
        return [position for position in loose if self.header[position] == name] or list(loose)

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.header):
            positions.setdefault(name_key(name), []).append(position)
        return positions

    def find(self, column: Column, advice: str = "") -> int:
        """Return the position of a column given by name or by position, or raise."""
        positions = self.matches(str(column))
        if len(positions) > 1:
            raise self.duplicate_error(positions)
        if positions:
            return positions[0]
        if isinstance(column, int) and -len(self.header) <= column < len(self.header):
            return column % len(self.header)
        raise self.header_error(f"there is no column {column!r}. {suggest(column, self.header)} {advice}".strip())

    def find_all(self, columns: Iterable[Column]) -> set[int]:
        """Return the positions of these columns, or raise. A duplicated name stands for each column that has it."""
        return {position for column in columns for position in self.matches(str(column)) or [self.find(column)]}

    def error(self, row: int, position: int, problem: str) -> DataError:
        """Build an error that names a cell's line and column."""
        column = self.header[position] or position
        return DataError(f"{self.origin}, {self.unit} {self.lines[row]}, column {column!r}: {problem}")

    def header_error(self, problem: str) -> DataError:
        """Build an error about the header."""
        line = "" if self.header_line is None else f", {self.unit} {self.header_line}"
        return DataError(f"{self.origin}{line}: {problem}")

    def duplicate_error(self, positions: Sequence[int]) -> DataError:
        """Build an error about columns with the same name."""
        first, second = positions[:2]
        return self.header_error(
            f"the column name {self.header[second]!r} appears twice, at positions {first} and {second}. "
            f"Rename one, or leave it out by position, as in ignore=[{second}]."
        )


def frame_table(frame: Any, reads_dates: bool = False) -> Table:
    """Convert a data frame or a dict of columns to text, losslessly, so that it is read like a CSV file."""
    if hasattr(frame, "items"):
        named = list(frame.items())
    elif hasattr(frame, "get_columns"):
        named = [(column.name, column) for column in frame.get_columns()]
    else:
        raise DataError(
            f"data_frame takes a pandas or polars DataFrame or a dict of columns, not {type(frame).__name__}."
        )
    header = [str(name).strip() for name, _ in named]
    if reads_dates:  # `tolist` turns NumPy's nanoseconds into integers, which are otherwise read as numbers
        named = [(name, x.astype("datetime64[us]") if _is_datetime_array(x) else x) for name, x in named]
    values = [_as_list(str(name), column) for name, column in named]
    columns = [TextColumn.of("" if value is None else str(value) for value in column) for column in values]
    floats = frozenset(position for position, column in enumerate(values) if any(map(_is_fraction, column)))
    check_same_length("columns", zip(header, columns, strict=True))
    if not columns or not columns[0]:
        raise DataError("the data frame has no rows.")
    return Table("the data frame", header, columns, np.arange(len(columns[0])), unit="row", floats=floats)


def _is_datetime_array(column: object) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind == "M"


def _is_fraction(value: object) -> bool:
    return not isinstance(value, str | int) and "." in str(value)


def _as_list(name: str, column: Any) -> list[Any]:
    is_scalar_array = getattr(column, "ndim", None) == 0
    if isinstance(column, Iterable) and not isinstance(column, str | bytes | dict | set) and not is_scalar_array:
        values = column.tolist() if hasattr(column, "tolist") else list(column)
        if not any(issubclass(kind, list | tuple | dict | np.ndarray) for kind in set(map(type, values))):
            return values
    raise DataError(f"the column {name!r} must be a list or array with one number or text per row.")
