"""Finds the table among the rows of a CSV file or a sheet: its header, and not its titles, comments or totals."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np

from fei.data.tables.number_parsing import is_number
from fei.data.tables.table import Table, name_key
from fei.data.tables.text_column import BLOCK_ROWS, TextColumn, pack
from fei.errors import BadArgument, DataError, warn
from fei.graph.validation import check_int

Record = tuple[int, Sequence[str]]  # the line that it starts on, and its cells

SAMPLE_ROWS = 200
_TOTALS = {"total", "totals", "grandtotal", "sum", "summe", "gesamt", "totale", "totaal", "average"}


@dataclass(frozen=True)
class Layout:
    """What is known of a table before it is read. The first three are the options of `csv`."""

    header: bool | Sequence[str] | None = None
    skip_lines: int = 0
    skip_last: int | None = None
    expected: Sequence[str] = ()  # column names, which help to tell the header from a title
    categories: Mapping[str, Collection[str]] = field(default_factory=dict)  # by column, those seen in training
    max_rows: int | None = None  # for a look at the first rows only

    def __post_init__(self) -> None:
        if isinstance(self.header, str) or not isinstance(self.header, bool | Sequence | None):
            raise BadArgument(f"header must be True, False or a list of column names, not {self.header!r:.80}.")
        last = 0 if self.skip_last is None else self.skip_last
        for option, count in (("skip_lines", self.skip_lines), ("skip_last", last)):
            check_int(int(count) if isinstance(count, bool) else count, option, minimum=0)

    @property
    def has_header(self) -> bool:
        return self.header is None or self.header is True


def is_comment(text: str) -> bool:
    """Whether a line or its first cell starts a comment. In "# of rooms", the sign stands for "number"."""
    return text.startswith("# ") and text[2:5].lower() != "of "


def build_table(
    origin: str, read: Callable[[], Iterator[Record]], layout: Layout, separator: str = ",", unit: str = "line"
) -> Table:
    """Build a table from the non-empty rows, which each call of `read` yields from the start."""
    records = read()
    if not (sample := list(islice(records, SAMPLE_ROWS))):
        raise DataError(f"{origin} is empty.")
    header_line = None
    if layout.has_header:
        start = _find_header(sample, layout)
        if (comment := _rival_comment(sample, start, layout)) is not None:
            is_data = _recurs(sample[start][1], sample[start + 1 :])
            first, second = ("the header", "data") if is_data else ("a comment", "the header")
            warn(
                f"{origin}, {unit} {sample[comment][0]} is read as {first}, and {unit} {sample[start][0]} as {second}. "
                "If the first names the columns, remove its '# '. If it is a comment, pass header=True."
            )
            start = comment if is_data else start
        header_line, cells = sample[start]
        names = [cell.strip() for cell in cells]
        if is_comment(names[0]):  # as numpy.savetxt writes a header
            names[0] = names[0].removeprefix("# ")
        if layout.header is None and _looks_like_data(names, layout.expected):
            raise DataError(
                f"{origin}, {unit} {header_line}: this {unit} holds numbers, so it does not look like a header. "
                "Pass header=False if it is data, or header=True if these are the columns' names."
            )
        records = chain(sample[start + 1 :], records)
    else:
        [(_, last)] = deque(chain(sample, records), maxlen=1)
        titles = _count_titles(read(), several_columns=len(last) > 1)
        given = list(layout.header) if isinstance(layout.header, Sequence) else None
        are_names = given and given != list(map(str, range(len(given))))
        names = given if given and are_names else _positions(islice(read(), titles, None), given)
        records = islice(read(), titles, None)
    empty = Table(origin, names[: _width(names)], [], np.arange(0), header_line, separator, unit)
    return _fill(replace(empty, is_headerless=header_line is None), islice(records, layout.max_rows), layout)


def _positions(records: Iterator[Record], names: list[str] | None) -> list[str]:
    """Number the columns of a headerless table: as many as most of its first rows have, less empty last ones."""
    sample = list(islice(records, SAMPLE_ROWS))
    usual = Counter(len(cells) for _, cells in sample).most_common(1)[0][0] if sample else 0
    width = len(names or ())
    for _, cells in chain(sample, records) if names is None else ():
        if (width := max(width, _width(cells))) >= usual:
            break
    return [str(position) for position in range(min(width, usual))]


def _fill(empty: Table, records: Iterator[Record], layout: Layout) -> Table:
    """Pack the rows into columns, a block at a time."""
    width = len(empty.header)
    held: deque[Record] = deque(islice(records, layout.skip_last or 1))  # the last rows so far
    lines: list[int] = []
    blocks: list[list[str]] = [[] for _ in range(width)]
    rows: list[Sequence[str]] = []

    def add(line: int, cells: Sequence[str]) -> None:
        if len(cells) != width:
            if is_comment(cells[0]) or (len(cells) == 1 and cells[0].startswith("#")):
                return
            if len(cells) < width or _width(cells) > width:
                raise _ragged_error(empty, line, cells)
        if len(rows) == BLOCK_ROWS:
            flush()
        lines.append(line)
        rows.append(cells)

    def flush() -> None:
        for column, cells in zip(blocks, zip(*rows, strict=False), strict=False):
            column.append(pack(cells))
        rows.clear()

    for record in records:
        held.append(record)
        add(*held.popleft())
    if layout.skip_last is None and lines and layout.max_rows is None:
        _check_no_totals_row(empty, held[0], layout, blocks, rows)
    if held and not layout.skip_last:
        add(*held[0])
    if not lines:
        raise DataError(f"{empty.origin} has no rows below its header. If it has no header, pass header=False.")
    flush()
    return replace(empty, columns=list(map(TextColumn, blocks)), lines=np.array(lines))


def _check_no_totals_row(
    table: Table, last: Record, layout: Layout, blocks: list[list[str]], rows: list[Sequence[str]]
) -> None:
    """Raise if the last row has a word such as "Total" that its column has nowhere else, not even in training."""
    line, cells = last
    trained = {name_key(name): categories for name, categories in layout.categories.items()}
    for position, (name, cell) in enumerate(zip(table.header, cells, strict=False)):
        if name_key(cell).rstrip(":") not in _TOTALS:
            continue
        # Without a header, a column's name is not known yet.
        known = chain(*trained.values()) if table.is_headerless else trained.get(name_key(name), ())
        is_known = name_key(cell) in map(name_key, known)
        if not (is_known or any(row[position] == cell for row in rows) or cell in TextColumn(blocks[position])):
            raise DataError(
                f"{table.origin}, {table.unit} {line}: the last row says {cell.strip()!r}, so it may not be data. "
                "Pass skip_last=1 to leave it out, or skip_last=0 to keep it."
            )


def _find_header(records: Sequence[Record], layout: Layout) -> int:
    """Return the index of the first row with the most expected names, or else of the first full-width row."""
    keys = set(map(name_key, layout.expected))
    usual = Counter(_width(cells) for _, cells in reversed(records)).most_common(1)[0][0]

    def rank(number: int) -> tuple[bool, int, bool, bool]:
        cells = records[number][1]
        filled = [cell.strip() for cell in cells if cell.strip()]
        known = len(keys & set(map(name_key, filled)))
        spread = _width(cells) >= min(2, usual)
        return spread, known, not is_comment(cells[0]), _width(cells) >= usual

    best = max(range(len(records)), key=rank)
    # A header that is too short must be reported, not skipped as a title.
    if best and _looks_like_data([cell.strip() for cell in records[best][1]], layout.expected):
        above = records[best - 1][1]
        names_each_column = layout.header is None and len(above) == len(records[best][1])
        return best - 1 if _width(above) > 1 and (names_each_column or not is_comment(above[0])) else best
    return best


def _rival_comment(records: Sequence[Record], header: int, layout: Layout) -> int | None:
    """Return the index of a comment above the header that could be the header too, as "# a,b" above "x,y" could."""
    cells = records[header][1]
    is_named = not set(map(name_key, layout.expected)).isdisjoint(map(name_key, cells))
    if layout.header or is_named or is_comment(cells[0]) or any(is_number(cell.strip()) for cell in cells):
        return None
    above = ((index, records[index][1]) for index in reversed(range(header)))
    return next((index for index, row in above if is_comment(row[0]) and _width(row) == _width(cells)), None)


def _recurs(cells: Sequence[str], below: Sequence[Record]) -> bool:
    """Whether a cell occurs again in its column, as data does. Joined files repeat their whole header instead."""
    rows = (row for _, row in below if row != cells)
    return any(cell.strip() and cell == other for row in rows for cell, other in zip(cells, row, strict=False))


def _looks_like_data(names: Sequence[str], expected: Sequence[str]) -> bool:
    if set(map(name_key, names)) & set(map(name_key, expected)):
        return False
    return any(map(is_number, names))


def _count_titles(records: Iterable[Record], several_columns: bool) -> int:
    """Count the title rows of a headerless file: leading comments and single text cells."""
    count = 0
    for _, cells in records:
        if not is_comment(cells[0]) and not (several_columns and len(cells) == 1 and not is_number(cells[0])):
            break
        count += 1
    return count


def _width(cells: Sequence[str]) -> int:
    """Count the cells, without trailing empty ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _ragged_error(table: Table, line: int, cells: Sequence[str]) -> DataError:
    names = table.header
    problem = f"{table.origin}, {table.unit} {line}: the table has {len(names)} columns, but this row has"
    if table.unit == "row":
        return DataError(f"{problem} {max(_width(cells), 1)}. Give each column a name, or pass skip_lines= or header=.")
    if len(cells) < len(names):
        count, where = len(cells), f"it ends before column {names[len(cells)]!r}. Complete or remove the line"
    else:
        quote = f"Quote values that hold {table.separator!r}"
        count, where = _width(cells), f"it goes on after column {names[-1]!r}. {quote}"
    return DataError(
        f"{problem} {count}: {where}, or pass separator= or skip_lines= if the file's layout was misjudged."
    )
