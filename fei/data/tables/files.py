"""Reads a file as a `Table`, in the format that its suffix names."""

from pathlib import Path

from fei.data.tables import parquet, workbook
from fei.data.tables.csv_parser import parse_csv
from fei.data.tables.layout import Layout
from fei.data.tables.table import Table
from fei.errors import BadArgument

SUFFIXES = (".csv", ".tsv", *workbook.SUFFIXES, *parquet.SUFFIXES)


def read_table(
    path: Path,
    layout: Layout,
    *,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    has_prose: bool = False,
) -> Table:
    """Read a workbook or a Parquet file, and any other file as CSV."""
    is_workbook = workbook.is_workbook(path)
    if not is_workbook and sheet is not None:
        raise BadArgument(f"{path} is not a workbook, so sheet does not apply.")
    if is_workbook:
        if separator or encoding:
            raise BadArgument(f"{path} is a workbook, so separator and encoding do not apply.")
        return workbook.read_workbook(path, sheet, layout)
    if path.suffix.lower() in parquet.SUFFIXES:
        if separator or encoding or isinstance(layout.header, list | tuple) or layout.skip_lines or layout.skip_last:
            raise BadArgument(
                f"{path} is Parquet, so separator, encoding, header, skip_lines and skip_last do not apply."
            )
        return parquet.read_parquet(path)
    return parse_csv(path, layout, separator, encoding, has_prose)
