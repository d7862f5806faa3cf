"""Reads JSON Lines, one object on each line, as a `Table` whose columns are the objects' keys."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fei.data.io.text import read_text
from fei.data.tables.table import Table
from fei.errors import DataError

SUFFIXES = (".jsonl", ".ndjson", ".json")


class Nested(str):
    """A cell that held a JSON list or object, as JSON text."""


class Number(str):
    """A JSON number, as it was written."""


def read_objects(path: Path, encoding: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its line number. Numbers stay text, as they were written."""
    decoder = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number, strict=False)
    # `splitlines` would also split at U+2028, which a JSON string may hold.
    for number, line in enumerate(read_text(path, encoding, "JSON Lines").split("\n"), 1):
        if not line.strip():
            continue
        try:
            if isinstance(value := decoder.decode(line.lstrip("\ufeff")), dict):
                yield number, value
                continue
            problem = "this is not an object"
        except json.JSONDecodeError as error:
            problem = f"this is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
        except RecursionError:
            problem = "this is nested too deeply"
        raise DataError(f'{path}, line {number}: {problem}. Each line must hold one object, such as {{"text": "a"}}.')


def parse_json_lines(path: Path, encoding: str | None = None) -> Table:
    """Parse a JSON Lines file. A null and an absent key both give an empty cell."""
    objects = dict(read_objects(path, encoding))
    header = list(dict.fromkeys(key for row in objects.values() for key in row))
    if not header:
        raise DataError(f"{path} is empty.")
    columns = [[_cell(row.get(key)) for row in objects.values()] for key in header]
    return Table(str(path), header, columns, np.array(list(objects)))


def valid_text(text: str) -> str:
    """The text with U+FFFD for half a surrogate pair, which is left where a text was cut inside an emoji."""
    return str(text) if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _cell(value: object) -> str:
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, list | dict):
        return Nested(json.dumps(value))
    return "" if value is None else json.dumps(value)
