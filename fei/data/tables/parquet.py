"""Reads a Parquet file as a `Table`, with pyarrow."""

import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fei.data.io.errors import check_unpacked_size
from fei.data.tables.json_lines import Nested
from fei.data.tables.table import Table
from fei.data.tables.text_column import TextColumn
from fei.data.tables.typed_cells import cell_text, check_cell_count, reading
from fei.errors import DataError

SUFFIXES = (".parquet", ".pq")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(path: Path) -> Table:
    """Read the columns one at a time. A pandas index comes first if it has a name, and is left out otherwise."""
    with reading(path, "a Parquet file", "pyarrow") as arrow:
        parquet = importlib.import_module("pyarrow.parquet")
        metadata = parquet.read_metadata(path)
        schema = metadata.schema.to_arrow_schema()
        check_cell_count(path, metadata.num_rows, len(schema), "Save a part of it.")
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_unpacked_size(sum(group.total_byte_size for group in groups), path.stat().st_size, "Save it as CSV.")
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in schema.names if not _UNNAMED_INDEX.fullmatch(name)]
        names.sort(key=lambda name: name not in index)
        if not names or not metadata.num_rows:
            raise DataError(f"{path} is empty.")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise DataError(f"{path}: the column name {repeated[0]!r} appears twice. Rename one.")
        # A text that repeats is stored once, and stays so until its full size is known.
        texts = [name for name in names if _is_text(arrow, schema.field(name).type)]
        with parquet.ParquetFile(path, read_dictionary=texts) as file:
            columns = [_texts(arrow, path, file.read([name], use_threads=False).column(name)) for name in names]
    kinds = [schema.field(name).type for name in names]
    floats = frozenset(
        col for col, kind in enumerate(kinds) if arrow.types.is_floating(kind) or arrow.types.is_decimal(kind)
    )
    header = [name.strip() for name in names]
    return Table(str(path), header, columns, np.arange(metadata.num_rows), unit="row", floats=floats)


def _is_text(arrow: Any, kind: Any) -> bool:
    return kind in (arrow.string(), arrow.large_string(), arrow.binary(), arrow.large_binary())


def _texts(arrow: Any, path: Path, column: Any) -> Sequence[str]:
    compute, types = importlib.import_module("pyarrow.compute"), arrow.types
    if types.is_dictionary(column.type):
        if _is_text(arrow, column.type.value_type):
            lengths = (compute.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
            check_unpacked_size(
                sum(compute.sum(chunk).as_py() or 0 for chunk in lengths), path.stat().st_size, "Save it as CSV."
            )
        column = column.cast(column.type.value_type)
    kind = column.type
    if types.is_nested(kind):
        return ["" if cell is None else Nested(json.dumps(cell, default=str)) for cell in column.to_pylist()]
    if types.is_floating(kind):
        column = compute.if_else(compute.is_nan(column), None, column)
    if types.is_floating(kind) or types.is_integer(kind) or kind in (arrow.string(), arrow.large_string()):
        return TextColumn.of(column.cast(arrow.large_string()).fill_null("").to_pylist())
    if types.is_timestamp(kind):  # Python's datetime has no nanoseconds
        column = column.cast(arrow.timestamp("us", kind.tz), safe=False)
    return TextColumn.of(map(cell_text, column.to_pylist()))
