"""Columns as a CSV file that a spreadsheet can open without running any of it."""

import csv
import io
import re
import sys
from pathlib import Path

from fei.cli.options import destination
from fei.cli.prediction_csv import Columns
from fei.filesystem import cannot_write, write_text
from fei.terminal_text import printable

_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
# A signed number, or a sign alone, is no formula.
_HARMLESS = re.compile(r"[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)?")


def as_text(cell: str) -> str:
    """An apostrophe in front is how spreadsheets mark text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def write_csv(columns: Columns, out: Path | None) -> None:
    """To a file, whole or not at all, or else to the standard output. Both get UTF-8."""
    rows = zip(*(map(as_text, [header, *cells]) for header, cells in columns), strict=True)
    text = "".join(map(_line, rows))
    if out is None and sys.stdout.isatty():
        sys.stdout.write(printable(text))
    elif out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        sys.stdout.writelines(text.splitlines(keepends=True))
    elif out.exists() and not out.is_file():  # a device or a pipe, which must not be replaced
        try:
            out.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(out, error) from None
    else:
        write_text(destination(out), text)


def _line(cells: tuple[str, ...]) -> str:
    # The writer quotes only the line breaks that its own line ending has.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(cells)
    return line.getvalue()[:-2] + "\n"
