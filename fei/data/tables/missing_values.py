"""Options for reading cells, and the handling of missing values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fei.data.tables.number_parsing import exact_value
from fei.data.tables.table import Table
from fei.data.tables.text_column import TextColumn
from fei.data.validation import FLOAT32_MAX, check_bool
from fei.errors import BadArgument, DataError

Missing = Literal["error", "mean", "drop", "indicate"] | float
Unknown = Literal["error", "ignore", "warn"]

_WORDS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "-NaN", "NaT", "Null", "?")
MISSING_VALUES = sorted({spelling for word in _WORDS for spelling in (word, word.lower(), word.upper())} | {"Nan"})


@dataclass(frozen=True)
class CellOptions:
    """Options for reading cells. None stands for the saved preprocessing's choice, or else the default."""

    missing: Missing | None = None
    missing_values: Sequence[str] | None = None
    unknown: Unknown | None = None
    decimal: str | None = None
    merge_spellings: bool = False
    drop_unlabelled: bool = False
    day_first: bool | None = None
    keep_na: frozenset[int] = frozenset()  # the positions of the columns in which NA is a value

    def __post_init__(self) -> None:
        missing = self.missing
        is_fill = isinstance(missing, int | float) and not isinstance(missing, bool)
        is_word = missing in (None, "error", "mean", "drop", "indicate")
        if not (math.fabs(float(missing or 0)) <= FLOAT32_MAX if is_fill else is_word):
            choices = "'error', 'indicate', 'mean', 'drop' or a finite number"
            raise BadArgument(f"missing must be {choices}, not {missing!r:.80}.")
        if self.unknown not in (None, "error", "ignore", "warn"):
            raise BadArgument(f"unknown must be 'error', 'warn' or 'ignore', not {self.unknown!r:.80}.")
        check_bool("merge_spellings", self.merge_spellings)
        check_bool("drop_unlabelled", self.drop_unlabelled)
        check_bool("day_first", False if self.day_first is None else self.day_first)
        if self.decimal not in (None, ".", ","):
            raise BadArgument(f"decimal must be '.' or ',', not {self.decimal!r:.80}.")

    def texts(self, table: Table, position: int) -> TextColumn:
        """Return one column, with each missing value as an empty string."""
        words = frozenset(MISSING_VALUES if self.missing_values is None else self.missing_values)
        words -= {"NA"} if position in self.keep_na else set()
        texts = table.stripped(position)
        if numbers := set(map(exact_value, words)) - {None}:  # -999 also stands for -999.0
            words |= {text for text in set(texts) if exact_value(text) in numbers}
        return texts.blanked(words)

    def complete_rows(
        self, table: Table, features: Sequence[int], labels: Sequence[int]
    ) -> tuple[Table, dict[int, TextColumn]]:
        """Return the rows to use, and these columns by position. Only values to be imputed stay missing."""
        columns = {position: self.texts(table, position) for position in [*features, *labels]}
        gaps = [position for position, texts in columns.items() if "" in texts]
        unlabelled = [position for position in labels if position in gaps] if self.drop_unlabelled else []
        if dropped := unlabelled or (gaps if self.missing == "drop" else []):
            kept = np.flatnonzero(np.all([np.fromiter(map(bool, columns[col]), bool) for col in dropped], axis=0))
            if kept.size:
                del columns
                return self.complete_rows(table.take(kept), features, labels)
            worst = table.header[max(gaps, key=lambda position: columns[position].count(""))]
            problem = "no row has a label." if unlabelled else f"missing='drop' leaves no rows. Try ignore=[{worst!r}]."
            raise DataError(f"{table.origin}: {problem}")
        for position in gaps:
            if position in labels or self.missing in (None, "error"):
                raise _gap_error(table, columns[position].index(""), position, position in labels)
        return table, columns


def _gap_error(table: Table, row: int, position: int, is_label: bool) -> DataError:
    written = table.column(position)[row].strip()
    fix = "Pass missing='drop' to leave out such rows"
    fix += (
        ", or drop_unlabelled=True to leave out only those with no label."
        if is_label
        else ", or missing='mean' or a number to fill the gaps."
    )
    if not written:
        return table.error(row, position, f"the value is missing. {fix}")
    return table.error(
        row, position, f"the value is missing ({written!r}). {fix} If it is a real value, pass missing_values=[]."
    )
