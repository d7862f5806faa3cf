"""Parses localized numbers: decimal point or comma, thousands separators, currencies and percentages."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from fei.data.tables.table import Table
from fei.data.tables.text_column import JOINT, TextColumn
from fei.data.validation import FLOAT32_MAX
from fei.errors import warn

_SIGN = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪]"
_CODE = "USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|kr|zł"
_BEFORE = re.compile(rf"([-+−(]?)({_SIGN}|(?:{_CODE}) )(.*)")
_AFTER = re.compile(rf"(.*?)({_SIGN}|{_CODE}|%)(\)?)")
_MAX_AMOUNT_LENGTH = 100  # no amount is longer, and the patterns would be slow on a page of text
_SPACERS = " \u00a0\u202f\u2009'’"


def _grammar(mark: str, other: str) -> re.Pattern[str]:
    # Groups of three digits, or of two and then three as in India.
    grouped = rf"[1-9]\d{{0,2}}([{other}{_SPACERS}])(?:(?:\d{{3}}\1)*|(?:\d\d\1)*)\d{{3}}"
    digits = rf"(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)"
    return re.compile(rf"[-+−]?(?:{digits}(?:e[-+]?\d{{1,4}})?|inf|infinity)", re.ASCII | re.IGNORECASE)


# By decimal mark: the number grammar, the translation to `float` syntax, and the fast path's symbols.
_GRAMMAR = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PLAIN = {".": str.maketrans("−", "-", "," + _SPACERS), ",": str.maketrans("−,", "-.", "." + _SPACERS)}
_PLAIN = {".": frozenset("-+eE."), ",": frozenset("-+eE,")}


def is_number(text: str) -> bool:
    """Whether the text is a number under either decimal mark."""
    return bool(_GRAMMAR["."].fullmatch(text) or _GRAMMAR[","].fullmatch(text))


def is_amount(text: str) -> bool:
    """Whether the text is a number, bare or as in `$5`, `12%` and `(3.50)`."""
    return is_number(text) or is_number(split_unit(text)[0])


def exact_value(text: str) -> Decimal | None:
    """Return the exact value of a numeric class or category, so that 1 equals 1.0 and 9 sorts before 10."""
    point, comma = (_GRAMMAR[mark].fullmatch(text) for mark in ".,")
    if not (point or comma) or (point and comma and "," in text):
        return None
    return Decimal(text.translate(_TO_PLAIN["." if point else ","]))


@dataclass(frozen=True)
class Notation:
    """The training table's number format: units and decimal marks by column position, and the separator."""

    units: Mapping[int, str] = field(default_factory=dict)
    marks: Mapping[int, str] = field(default_factory=dict)
    separator: str | None = None


def read_numbers(
    table: Table, columns: Mapping[int, Sequence[str]], decimal: str | None, trained: Notation | None = None
) -> dict[int, NDArray[np.float64]]:
    """Parse columns of text to float64, by position. An empty string gives NaN."""
    trained = trained or Notation()
    bare = {col: strip_units(table, col, texts, trained.units.get(col)) for col, texts in columns.items()}
    detected = {position: decimal or _decimal_mark(texts) for position, (texts, _) in bare.items()}
    in_file = {mark for mark in detected.values() if mark}
    # Ambiguous values use the training marks, unless this table has another separator or other marks.
    same_notation = len({trained.separator, table.visible_separator} - {None}) < 2 and all(
        mark in (None, trained.marks.get(col, mark)) for col, mark in detected.items() if col not in table.floats
    )
    numbers = {}
    for position, (texts, unit) in bare.items():
        saved = trained.marks.get(position)
        if position in table.floats and "," not in texts.symbols:
            mark = "."
        elif known := detected[position] or (saved if same_notation else None):
            mark = known
        else:
            mark = _infer_mark(table, position, texts, in_file, unit not in ("", "%"), saved)
        values = _parse(table, position, texts, mark)
        for row in np.flatnonzero(np.abs(values) > FLOAT32_MAX)[:1]:
            raise table.error(
                row,
                position,
                f"{texts[row]!r:.60} is infinite or too large for float32. "
                f"Correct it, list it in missing_values=, or pass ignore=[{table.header[position]!r}].",
            )
        numbers[position] = values
    return numbers


def read_column(table: Table, position: int, texts: Sequence[str], decimal: str | None) -> NDArray[np.float64]:
    """Parse one column alone. Where its values fit both decimal marks, the numbers in the other columns decide."""
    bare = strip_units(table, position, texts)[0]
    if not decimal and position not in table.floats and bare.symbols & {".", ","} and not _decimal_mark(bare):
        written = (table.texts(col) for col in range(len(table.header)) if col not in table.floats)
        marks = {_decimal_mark(TextColumn.of(split_unit(text)[0] for text in cells)) for cells in written} - {None}
        decimal = marks.pop() if len(marks) == 1 else None
    return read_numbers(table, {position: texts}, decimal)[position]


def decimal_marks(table: Table, columns: Mapping[int, Sequence[str]], decimal: str | None) -> dict[int, str]:
    """Return the decimal mark of each column for which `decimal` or the table's text determines it."""
    written = {col: strip_units(table, col, texts)[0] for col, texts in columns.items() if col not in table.floats}
    detected = {position: decimal or _decimal_mark(texts) for position, texts in written.items()}
    in_file = set(detected.values()) - {None}
    usual = in_file.pop() if len(in_file) == 1 else None
    return {position: mark for position, shown in detected.items() if (mark := shown or usual)}


def split_unit(text: str) -> tuple[str, str]:
    """Split a text into its number and its unit or "": `($1,200)` gives `-1,200` and `$`."""
    unit = ""
    if len(text) > _MAX_AMOUNT_LENGTH:
        return text, unit
    if match := _BEFORE.fullmatch(text) or _AFTER.fullmatch(text):
        text, unit = match[1].strip() + match[3].strip(), match[2].strip()
    if text.startswith("(") and text.endswith(")"):
        return f"-{text[1:-1].strip()}", unit
    # Without decimals, 2- is as likely a grade and 65- a range.
    if text.endswith("-") and ("." in text or "," in text):
        return f"-{text[:-1]}", unit
    return text, unit


def resolve_unit(table: Table, position: int, units: Sequence[str | None], trained: str | None) -> str:
    """Return a column's single unit, or raise. Cells whose unit is None are ignored; a currency is optional."""
    rows = {unit: row for row, unit in reversed(list(enumerate(units))) if unit is not None}
    in_order = sorted(rows, key=rows.__getitem__)
    usual = trained or next(filter(None, in_order), "")
    if usual == "%" and trained == "":
        usual = ""
    for unit in in_order:
        if unit != usual and ("%" in (unit, usual) or (unit and usual)):
            where = "the training data" if usual == trained else f"{table.unit} {table.lines[rows[usual]]}"
            problem = f"this value has {unit or 'no unit'}, but {where} has {usual or 'no unit'}."
            raise table.error(rows[unit], position, f"{problem} Write the column in one unit.")
    return usual


def strip_units(
    table: Table, position: int, texts: Sequence[str], trained: str | None = None
) -> tuple[TextColumn, str]:
    """Return a column without its units, and the unit or "". Cells that are not amounts are unchanged."""
    texts = TextColumn.of(texts)
    is_bare = texts.symbols <= _PLAIN["."] | _PLAIN[","]
    if trained != "%" and is_bare and not texts.has_trailing_minus:
        return texts, ""
    parts = {text: split for text in set(texts) if is_number((split := split_unit(text))[0])}
    # Zero is the same in every unit, and is often typed with none.
    units = [parts[text][1] if text in parts and text != "0" else None for text in texts]
    bare = TextColumn.of(parts[text][0] if text in parts else text for text in texts)
    return bare, resolve_unit(table, position, units, trained)


def _decimal_mark(texts: TextColumn) -> str | None:
    """Return the decimal mark of the first unambiguous value: 1,5 is unambiguous, and 1,500 is not."""
    for text in texts if texts.symbols & {".", ","} else ():
        if "." in text or "," in text:
            fitting = [mark for mark, grammar in _GRAMMAR.items() if grammar.fullmatch(text)]
            if len(fitting) == 1:
                return fitting[0]
    return None


def _infer_mark(
    table: Table, position: int, texts: TextColumn, in_file: set[str], is_money: bool, saved: str | None
) -> str:
    """Infer the decimal mark of a column with only ambiguous values from the rest of the table, or raise."""
    marked = texts if texts.symbols & {".", ","} else ()
    row = next((row for row, text in enumerate(marked) if ("." in text or "," in text) and is_number(text)), None)
    if row is None:
        return "."
    # In a comma-separated file, 1.234 is a fraction: locales that write it for 1234 use another separator.
    points_between_commas = table.separator == "," and not is_money and "," not in texts.symbols
    marks = in_file | {"."} if points_between_commas else in_file
    if len(marks) == 1 and saved in (None, *marks):
        return marks.pop()
    if len(marks) == 1 and in_file:
        choice = f"{texts[row]!r} is read with this table's decimal mark {(mark := marks.pop())!r}"
        problem = f"{choice}, but training had {saved!r}. Pass decimal= to choose."
        warn(table.error(row, position, problem).message)
        return mark
    readings = [f"decimal={mark!r} to read it as {float(texts[row].translate(_TO_PLAIN[mark])):g}" for mark in ".,"]
    raise table.error(row, position, f"{texts[row]!r} is ambiguous. Pass {', or '.join(readings)}.")


def plain_numbers(texts: TextColumn, mark: str = ".") -> NDArray[np.float64] | None:
    """Parse a column of only digits, signs, exponents and this mark, with NaN for "". Return None for any other."""
    if texts and texts.symbols <= _PLAIN[mark]:
        with contextlib.suppress(ValueError):
            return np.concatenate([_parse_block(block.replace(",", ".")) for block in texts.blocks])
    return None


def _parse_block(block: str) -> NDArray[np.float64]:
    # The JSON parser rounds as `float` does and is several times faster, but it refuses +1, .5 and 007.
    listed = f",{block.replace(JOINT, ',')},"
    if ",," in listed:
        listed = listed.replace(",,", ",NaN,").replace(",,", ",NaN,")
    try:
        numbers = from_json(f"[{listed[1:-1]}]")
        return np.fromiter(numbers, np.float64, len(numbers))
    except (ValueError, OverflowError):
        return np.array([float(text or "nan") for text in block.split(JOINT)])


def _parse(table: Table, position: int, texts: TextColumn, mark: str) -> NDArray[np.float64]:
    if (values := plain_numbers(texts, mark)) is not None:
        return values
    name = table.header[position]
    for row, text in enumerate(texts):
        if not text or _GRAMMAR[mark].fullmatch(text):
            continue
        if is_number(text):
            problem = f"does not fit the decimal mark {mark!r}. Write the column in one way, and name it with decimal=."
        else:
            problem = (
                f"is not a number. Correct it, or list it in missing_values= if it marks a gap. "
                f"For a column that is not numeric, train with categorical=[{name!r}] or ignore=[{name!r}]."
            )
        raise table.error(row, position, f"{text!r:.60} {problem}")
    return np.array([float(text.translate(_TO_PLAIN[mark]) or "nan") for text in texts])
