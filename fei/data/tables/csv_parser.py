"""CSV parsing: detects the separator, and splits the lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

from fei.data.io.text import open_lines
from fei.data.tables.layout import SAMPLE_ROWS, Layout, Record, build_table, is_comment
from fei.data.tables.number_parsing import is_amount
from fei.data.tables.table import Table, name_key
from fei.errors import BadArgument, DataError

# The comma comes last, and so loses ties, because it is also a decimal mark.
SEPARATORS = "\t;|,"
_ONE_COLUMN = "\x1f"  # a separator that no text holds
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[\t;|, ]*$', re.IGNORECASE)


def parse_csv(
    path: Path, layout: Layout, separator: str | None = None, encoding: str | None = None, has_prose: bool = False
) -> Table:
    """Parse a CSV file into a `Table`.

    With `has_prose`, the expected names decide the separator, since sentences are full of commas and semicolons.
    """
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise BadArgument(f"separator must be one character, such as ';' or a tab, not {separator!r}.")
    read_lines, skipped = open_lines(path, encoding, "CSV"), int(layout.skip_lines)
    if not skipped and (declared := _SEPARATOR_LINE.match(next(read_lines(), ""))):
        separator, skipped = separator or declared[1], 1

    def lines() -> Iterator[str]:
        return islice(read_lines(), skipped, None)

    if has_prose and layout.has_header:
        separator = separator or _header_separator(lines(), layout.expected)
    chosen = separator or _find_separator(lines(), layout.has_header)
    is_padded = not has_prose or _is_padded(islice(lines(), layout.max_rows), chosen)
    return build_table(str(path), lambda: _records(path, lines(), skipped, chosen, is_padded), layout, chosen)


def _is_padded(lines: Iterator[str], separator: str) -> bool:
    """Whether the header or a quoted cell follows a space. If not, a text keeps its own, which changes its tokens."""
    first = next(filter(str.strip, lines), "").lstrip()
    padded_quote = re.compile(re.escape(separator) + ' +"[^"]')
    return f"{separator} " in first or any(padded_quote.search(line) for line in lines if ' "' in line)


def _records(path: Path, lines: Iterator[str], number: int, separator: str, is_padded: bool) -> Iterator[Record]:
    """Yield the non-empty rows with their line numbers, which count on from `number`."""
    first: list[str] = []  # the line that the reader gets next
    further: list[str] = []  # those that it took to finish the row

    def feed() -> Iterator[str]:
        while True:
            if first:
                yield first.pop()
            elif (line := next(lines, None)) is None:
                raise csv.Error
            else:
                further.append(line)
                yield line

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=is_padded)
    limit, gap = csv.field_size_limit(), f"{separator} "
    try:
        for line in lines:
            number += 1
            # `split` is several times faster than the reader, and agrees with it without quotes and padding.
            if '"' in line or len(line) > limit or (" " in line and (gap in line or line[0] == " ")):
                first.append(line)
                cells = next(reader)
                if further:
                    _check_quotes([line, *further], separator)
            else:
                cells = line.removesuffix("\n").split(separator)
            # pandas writes an empty text as "" where it is the row's only cell.
            if any(map(str.strip, cells)) or (separator, line[0]) == (_ONE_COLUMN, '"'):
                yield number, cells
            if further:
                number += len(further)
                further.clear()
    except csv.Error:
        raise DataError(
            f"{path}, line {number}: a quote is not closed, or a cell tops {csv.field_size_limit():,} characters. "
            'A quote inside a quoted value is written twice ("").'
        ) from None


def _check_quotes(lines: list[str], separator: str) -> None:
    """Parse a multi-line row strictly, because a stray quote would otherwise absorb the following rows."""
    trimmed = [re.sub(f'" +(?={re.escape(separator)}|$)', '"', line) for line in lines]
    list(csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True))


def _header_separator(lines: Iterable[str], expected: Sequence[str]) -> str | None:
    """Return the separator that splits the most expected names from the first line, if it has any."""
    keys, first = set(map(name_key, expected)), next((line for line in lines if line.strip()), "")
    found = {
        separator: len(keys & {name_key(cell.strip().strip('"')) for cell in first.split(separator)})
        for separator in _ONE_COLUMN + SEPARATORS
    }
    return max(found, key=found.__getitem__) if any(found.values()) else None


def _find_separator(lines: Iterable[str], has_header: bool) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    sample = list(islice((line[:100_000] for line in lines if line.strip()), SAMPLE_ROWS))
    comments = list(takewhile(is_comment, sample))
    sample = [line for line in sample if not is_comment(line)] or sample
    if comments and has_header and is_amount(sample[0].strip()):  # the header is above, as in "# rooms,area"
        sample = comments[-1:] + sample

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
