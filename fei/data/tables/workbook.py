"""Reads a sheet of an Excel or OpenDocument workbook as a `Table`, with python-calamine."""

import contextlib
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fei.data.io.errors import check_unpacked_size
from fei.data.tables.layout import SAMPLE_ROWS, Layout, Record, build_table
from fei.data.tables.table import Table, name_key
from fei.data.tables.typed_cells import cell_text, check_cell_count, reading
from fei.errors import BadArgument, DataError, suggest, warn

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_FILLED_CELL = re.compile(rb'\br="([A-Z]{1,3})(\d{1,10})"[^<>/]*><')


def is_workbook(path: Path) -> bool:
    """Whether the name is a workbook's. Programs also export text as .xls, so there the content decides."""
    if path.suffix.lower() == ".xls":
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(4) in (b"\xd0\xcf\x11\xe0", b"PK\x03\x04")
    return path.suffix.lower() in SUFFIXES


def read_workbook(path: Path, sheet: str | int | None, layout: Layout) -> Table:
    """Read one sheet, given by name or by position, or else chosen by its columns."""
    if isinstance(sheet, bool) or not isinstance(sheet, str | int | None):
        raise BadArgument(f"sheet must be a sheet's name, or its position from 0, not {sheet!r:.80}.")
    with reading(path, "a workbook", "python_calamine") as calamine:
        _check_size(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            if sheet is None:
                cells = _default_sheet(path, book, calamine, layout.expected)
            else:
                cells = book.get_sheet_by_name(_sheet_name(path, book.sheet_names, sheet), load_merged_cells=False)
        floats: set[int] = set()

        def records() -> Iterator[Record]:
            if cells.start is None:
                return
            # The rows start at the sheet's first, and the columns at the first that is not empty.
            for number, row in enumerate(cells.iter_rows(preserve_errors=True), 1):
                texts = [cell.value if isinstance(cell, calamine.CellError) else cell_text(cell) for cell in row]
                if number > layout.skip_lines and any(map(str.strip, texts)):
                    floats.update(col for col, cell in enumerate(row) if isinstance(cell, float) and cell % 1)
                    yield number, texts

        table = build_table(f"{path}, sheet {cells.name!r}", records, layout, unit="row")
    return replace(table, floats=frozenset(floats))


def _default_sheet(path: Path, book: Any, calamine: Any, expected: Sequence[str]) -> Any:
    """The first visible sheet that is not empty and has as many of the expected column names as any."""
    shown = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
    keys, best, most = set(map(name_key, expected)), None, -1
    for name in names:
        if most < len(keys) and (cells := book.get_sheet_by_name(name, load_merged_cells=False)).start is not None:
            found = keys & {name_key(cell_text(cell)) for row in islice(cells.iter_rows(), SAMPLE_ROWS) for cell in row}
            if len(found) > most:
                best, most = cells, len(found)
    if best is None:
        raise DataError(f"{path} is empty.")
    if len(names) > 1:
        warn(f"{path} has the sheets {names}, and {best.name!r} is read. Pass sheet= to choose.")
    return best


def _sheet_name(path: Path, names: list[str], sheet: str | int) -> str:
    for name in names:
        if name.strip().casefold() == str(sheet).strip().casefold():
            return name
    if str(sheet) in map(str, range(len(names))):
        return names[int(sheet)]
    raise DataError(f"{path} has no sheet {sheet!r}. {suggest(sheet, names)}")


def _check_size(path: Path) -> None:
    """Refuse what the library would run out of memory on: it holds a sheet's whole rectangle, empty cells too."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(
            sum(member.file_size for member in archive.infolist()), path.stat().st_size, "Save it as CSV."
        )
        for name in archive.namelist():
            if not name.startswith("xl/worksheets/"):
                continue
            height, width, tail = 0, 0, b""
            with archive.open(name) as part:
                while block := part.read(1 << 20):
                    if found := _FILLED_CELL.findall(tail + block):
                        columns, rows = map(set, zip(*found, strict=True))
                        height, width = max(height, *map(int, rows)), max(width, *map(_column_number, columns))
                    tail = block[-200:]
            check_cell_count(path, height, width, "Delete any stray cell far from the table, or save it as CSV.")


def _column_number(letters: bytes) -> int:
    """A is 1, and AA is 27."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
