"""CSV parsing: detects the separator and the header row, and checks the number of cells in every row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from fei.data.io.text import read_text
from fei.data.tables.number_parsing import is_amount, is_number
from fei.data.tables.table import Table, name_key
from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int

Record = tuple[int, tuple[str, ...]]  # the line that it starts on, and its cells

# The comma comes last, and so loses ties, because it is also a decimal mark.
SEPARATORS = "\t;|,"
_ONE_COLUMN = "\x1f"  # a separator that no text holds
SAMPLE_ROWS = 200
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[\t;|, ]*$', re.IGNORECASE)
_TOTALS = {"total", "totals", "grandtotal", "sum", "summe", "gesamt", "totale", "totaal", "average"}
_END = "\0"  # a sentinel: read_text rejects text that contains it


def parse_csv(
    path: Path,
    *,
    separator: str | None = None,
    header: bool | Sequence[str] | None = None,
    skip_lines: int = 0,
    skip_last: int | None = None,
    encoding: str | None = None,
    expected: Sequence[str] = (),
    has_prose: bool = False,
) -> Table:
    """Parse a CSV file into a `Table`. The column names in `expected` help to tell the header from a title.

    With `has_prose`, they also decide the separator, since sentences are full of commas and semicolons.
    """
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise BadArgument(f"separator must be one character, such as ';' or a tab, not {separator!r}.")
    if isinstance(header, str) or not isinstance(header, bool | Sequence | None):
        raise BadArgument(f"header must be True, False or a list of column names, not {header!r:.80}.")
    for option, count in (("skip_lines", skip_lines), ("skip_last", 0 if skip_last is None else skip_last)):
        check_int(int(count) if isinstance(count, bool) else count, option, minimum=0)
    has_header = header is None or header is True

    lines = io.StringIO(read_text(path, encoding, "CSV")).readlines()
    lines[:skip_lines] = ["\n"] * len(lines[:skip_lines])  # blanked, not removed, to keep the line numbers
    if lines and (declared := _SEPARATOR_LINE.match(lines[0])):
        separator, lines[0] = separator or declared[1], "\n"
    if has_prose and has_header:
        separator = separator or _header_separator(lines, expected)
    separator = separator or _find_separator(lines, has_header)
    # A space before a text changes its tokens, so it stays unless the header or a quoted cell is padded too.
    content, gap = "".join(lines).lstrip() if has_prose else "", re.escape(separator) + " +"
    records = list(
        _records(path, lines, separator, not has_prose or bool(re.search(rf'\A.*{gap}|{gap}"[^"]', content)))
    )
    if not records:
        raise DataError(f"{path} is empty.")

    header_line = None
    if has_header:
        start = _find_header(records[:SAMPLE_ROWS], expected)
        header_line, cells = records[start]
        names = [cell.strip() for cell in cells]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
        if header is None and _looks_like_data(names, expected):
            raise DataError(
                f"{path}, line {header_line}: this line holds numbers, so it does not look like a header. "
                "Pass header=False if it is data, or header=True if these are the columns' names."
            )
        records = records[start + 1 :]
    else:
        records = records[_count_titles(records) :]
        width = max((_width(cells) for _, cells in records), default=0)
        names = list(header) if isinstance(header, Sequence) else [str(position) for position in range(width)]
    if skip_last is None:
        _check_no_totals_row(path, records)
    return _assemble(path, names, records[: -skip_last if skip_last else None], header_line, separator)


def _check_no_totals_row(path: Path, records: Sequence[Record]) -> None:
    """Raise if the last row looks like a spreadsheet's row of totals."""
    for line, cells in records[1:][-1:]:
        for position, cell in enumerate(cells):
            if name_key(cell).rstrip(":") in _TOTALS and all(cell not in row[position:][:1] for _, row in records[:-1]):
                raise DataError(
                    f"{path}, line {line}: the last row says {cell.strip()!r}, so it may not be data. "
                    "Pass skip_last=1 to leave it out, or skip_last=0 to keep it."
                )


def _records(path: Path, lines: list[str], separator: str, is_padded: bool) -> Iterator[Record]:
    """Yield the non-empty rows, with their line numbers."""
    reader = csv.reader([*lines, _END], delimiter=separator, skipinitialspace=is_padded)
    start = 0
    try:
        for cells in reader:
            end = reader.line_num
            if end - start > 1:
                _check_quotes(lines[start:end], separator)
            # pandas writes an empty text as "" where it is the row's only cell.
            if start < len(lines) and (
                any(map(str.strip, cells)) or (separator, lines[start][0]) == (_ONE_COLUMN, '"')
            ):
                yield start + 1, tuple(cells)
            start = end
    except csv.Error:
        raise DataError(
            f"{path}, line {start + 1}: a quote is not closed, or a cell tops {csv.field_size_limit():,} characters. "
            'A quote inside a quoted value is written twice ("").'
        ) from None


def _check_quotes(lines: list[str], separator: str) -> None:
    """Parse a multi-line row strictly, because a stray quote would otherwise absorb the following rows."""
    trimmed = [re.sub(f'" +(?={re.escape(separator)}|$)', '"', line) for line in lines]
    list(csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True))


def _header_separator(lines: list[str], expected: Sequence[str]) -> str | None:
    """Return the separator that splits the most expected names from the first line, if it has any."""
    keys, first = set(map(name_key, expected)), next((line for line in lines if line.strip()), "")
    found = {
        separator: len(keys & {name_key(cell.strip().strip('"')) for cell in first.split(separator)})
        for separator in _ONE_COLUMN + SEPARATORS
    }
    return max(found, key=found.__getitem__) if any(found.values()) else None


def _find_separator(lines: list[str], has_header: bool) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    sample = list(islice((line[:100_000] for line in lines if line.strip()), SAMPLE_ROWS))
    sample = [line for line in sample if not line.startswith("# ")] or sample

    def score(separator: str) -> int:
        try:
            widths = [len(cells) for cells in csv.reader(sample, delimiter=separator, skipinitialspace=True)]
        except csv.Error:
            return 0
        cut = [width for width in widths if width > 1]
        only_in_titles = not cut or (widths[-1] == 1 and 2 * len(cut) < len(widths))
        return 0 if only_in_titles else max(Counter(cut).values())

    best = max(SEPARATORS, key=score)
    one_column_of_numbers = has_header and all(is_amount(line.strip()) for line in sample if "," in line)
    if score(best) and not (best == "," and one_column_of_numbers):
        return best
    # One column. Where its values hold commas, they must not be split.
    return ";" if one_column_of_numbers and any("," in line for line in sample) else ","


def _find_header(records: Sequence[Record], expected: Sequence[str]) -> int:
    """Return the index of the first row with the most expected names, or else of the first full-width row."""
    keys = set(map(name_key, expected))
    usual = Counter(_width(cells) for _, cells in reversed(records)).most_common(1)[0][0]

    def rank(number: int) -> tuple[bool, int, bool, bool]:
        cells = records[number][1]
        filled = [cell.strip() for cell in cells if cell.strip()]
        known = len(keys & {name_key(cell.removeprefix("# ")) for cell in filled})
        spread = _width(cells) >= min(2, usual)
        return spread, known, not cells[0].startswith("# "), _width(cells) >= usual

    best = max(range(len(records)), key=rank)
    # A header that is too short must be reported, not skipped as a title.
    if best and _looks_like_data([cell.strip() for cell in records[best][1]], expected):
        above = records[best - 1][1]
        return best - 1 if _width(above) > 1 and not above[0].startswith("# ") else best
    return best


def _looks_like_data(names: Sequence[str], expected: Sequence[str]) -> bool:
    if set(map(name_key, names)) & set(map(name_key, expected)):
        return False
    return any(map(is_number, names))


def _count_titles(records: Sequence[Record]) -> int:
    """Count the title rows of a headerless file: leading comments and single text cells."""
    several_columns = len(records[-1][1]) > 1
    for number, (_, cells) in enumerate(records):
        if not cells[0].startswith("# ") and not (several_columns and len(cells) == 1 and not is_number(cells[0])):
            return number
    return len(records)


def _width(cells: Sequence[str]) -> int:
    """Count the cells, without trailing empty ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _assemble(path: Path, names: list[str], records: list[Record], header_line: int | None, separator: str) -> Table:
    width = _width(names)
    if header_line is None and records:
        # Without a header, the width is the most common one in the first rows, not the largest.
        usual = Counter(len(cells) for _, cells in records[:SAMPLE_ROWS]).most_common(1)[0][0]
        width = min(width, usual) if names == list(map(str, range(width))) else width
    lines, rows = [], []
    for line, cells in records:
        if len(cells) != width:
            if cells[0].startswith("# ") or (len(cells) == 1 and cells[0].startswith("#")):
                continue
            if len(cells) < width or _width(cells) > width:
                raise _ragged_error(path, line, cells, names[:width], separator)
        lines.append(line)
        rows.append(cells[:width])
    if not rows:
        raise DataError(f"{path} has no rows below its header. If it has no header, pass header=False.")
    return Table(str(path), names[:width], np.array(rows, object), np.array(lines), header_line, separator)


def _ragged_error(path: Path, line: int, cells: Sequence[str], names: Sequence[str], separator: str) -> DataError:
    if len(cells) < len(names):
        count, where = len(cells), f"it ends before column {names[len(cells)]!r}. Complete or remove the line"
    else:
        count, where = _width(cells), f"it goes on after column {names[-1]!r}. Quote values that hold {separator!r}"
    return DataError(
        f"{path}, line {line}: the table has {len(names)} columns, but this row has {count}: {where}, "
        "or pass separator= or skip_lines= if the file's layout was misjudged."
    )
