"""What the readers of workbooks and Parquet files share: cells as text, size limits and errors."""

import contextlib
import datetime
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fei.errors import DataError, FeiError

MAX_CELLS = 100_000_000


def cell_text(value: object) -> str:
    """Write a value as a CSV file would hold it: 3.0 as 3, a date in ISO 8601, and a null as nothing."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


@contextlib.contextmanager
def reading(path: Path, kind: str, library: str) -> Iterator[Any]:
    """Import the library that reads this kind of file, and turn its failures into a `DataError`."""
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise DataError(
            f"{path} is {kind}, which needs {library}. Install it with: pip install 'fei[tables]'"
        ) from None
    try:
        path.open("rb").close()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    try:
        yield module
    except (FeiError, KeyboardInterrupt, SystemExit, Warning):
        raise
    except BaseException as error:  # a panic in a Rust library is not an Exception
        cause = repr(str(error).strip() or type(error).__name__)
        raise DataError(f"cannot read {path} as {kind}: {cause:.200}. Save it again, or as CSV.") from None


def check_cell_count(path: Path, rows: int, columns: int, advice: str) -> None:
    """Raise if a table has too many cells, which a small file can declare."""
    if rows * columns > MAX_CELLS:
        raise DataError(f"{path} spans {rows:,} rows and {columns:,} columns, over {MAX_CELLS:,} cells. {advice}")
