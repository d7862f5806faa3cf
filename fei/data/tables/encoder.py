"""`FeatureEncoder`: the formulas that turn a table's values into the model's input.

They use few NumPy functions, so that a raw export can record them as ONNX nodes (fei/train/export/raw_tables.py).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fei.data.tables.dates import DAY
from fei.data.validation import FLOAT32_MAX

Values = Any  # a float64 array, or an ONNX tensor that stands for one


class Feature(NamedTuple):
    column: int
    name: str
    is_continuous: bool


def smooth_clip(z: Values) -> Values:
    """Leave values near 0 as they are, and bound all to (-3, 3), as RealMLP does (arXiv 2407.04491)."""
    return z / np.sqrt(1 + (z / 3) * (z / 3))


def category_features(counts: NDArray[Any], means: NDArray[Any], most: float) -> NDArray[np.float64]:
    """Each category's log frequency and label means, and a last row for an unknown one. `most` is the top count."""
    frequency = 2 * np.log1p(np.append(counts, 0)) / np.log1p(max(most, 1)) - 1
    return np.column_stack([frequency, *(smooth_clip(np.append(mean, 0)) for mean in means)])


class FeatureEncoder:
    """Encodes rows that hold a number, a date's seconds or a category's code in each column, or NaN for a gap.

    Columns of one kind are encoded together. `features` describes the columns of the result.
    """

    def __init__(self, fitted: Mapping[str, Any]) -> None:
        self._fitted, self._columns = fitted, fitted["columns"]
        self._is_robust = fitted.get("scaling") == "robust"
        self._dates, self._flags, self._gaps = (self._having(key) for key in ("date", "flag", "gaps"))
        self._numbers = sorted(set(self._having("scale")) - {*self._dates, *self._flags})
        self._tables = {
            index: category_features(np.array(column["counts"]), np.array(column["means"]), max(column["counts"]))
            for index, column in enumerate(self._columns)
            if "counts" in column
        }
        one_hot = [
            (index, code)
            for index, column in enumerate(self._columns)
            for code in column.get("frequent", range(len(column.get("categories", ()))))
        ]
        self._coded, self._codes = np.array(one_hot, np.intp).reshape(-1, 2).T
        self._shift, self._scale = self._stored("center" if self._is_robust else "mean"), self._stored("scale")
        missing = fitted["missing"]
        self._fill = self._shift if isinstance(missing, str) else np.full(len(self._columns), float(missing))

        features = list(self._describe())
        # The sort is stable, so a column's features keep their order.
        keys = [(self._is_robust and not feature.is_continuous, feature.column) for feature in features]
        self._order = np.array(sorted(range(len(features)), key=keys.__getitem__))
        self.features = [features[index] for index in self._order]

    def __call__(self, values: Values, looked_up: Mapping[int, Values] | None = None) -> Values:
        """Return float32 (rows, features). `looked_up` replaces the saved features of some columns' categories."""
        blocks = [block.astype(np.float32) for block in self._blocks(values, looked_up or {})]
        return np.take(np.concatenate(blocks, axis=1), self._order, axis=1)

    def overflows(self, values: NDArray[np.float64]) -> Iterator[tuple[int, int]]:
        """Yield the row and column of values that overflow float32 once standardized."""
        for index in [] if self._is_robust else self._numbers:
            for row in np.flatnonzero(np.abs(self._scaled(values, [index])) > FLOAT32_MAX):
                yield int(row), index

    def _blocks(self, values: Values, looked_up: Mapping[int, Values]) -> Iterator[Values]:
        if self._numbers:
            yield self._scaled(values, self._numbers)
        if self._flags:
            low, high = np.array([self._columns[index]["flag"] for index in self._flags]).T
            # In float32, so that the two values give exactly 0 and 1 from a float32 input too.
            flags = self._filled(values, self._flags).astype(np.float32)
            low, high = low.astype(np.float32), high.astype(np.float32)
            yield np.minimum(np.maximum((flags - low) / (high - low), 0), 1)
        for index in self._dates:
            yield from _date_blocks(np.take(values, [index], axis=1), self._columns[index])
        for index, table in self._tables.items():
            yield looked_up[index] if index in looked_up else look_up(table, np.take(values, index, axis=1))
        if self._coded.size:
            yield np.take(values, self._coded, axis=1) == self._codes
        if self._gaps:
            yield np.isnan(np.take(values, self._gaps, axis=1))

    def _describe(self) -> Iterator[Feature]:
        """The features in the order of `_blocks`."""
        names = [column["name"] for column in self._columns]
        yield from (Feature(index, names[index], True) for index in self._numbers)
        yield from (Feature(index, names[index], False) for index in self._flags)
        for index in self._dates:
            for part in self._columns[index]["date"]:
                yield from (Feature(index, f"{names[index]}: {name}", part != "week") for name in _DATE_FEATURES[part])
        for index in self._tables:
            statistics = ["frequency", *(f"mean of {label}" for label in self._fitted["averaged"])]
            yield from (Feature(index, f"{names[index]}: {name}", True) for name in statistics)
        for index, code in zip(self._coded.tolist(), self._codes.tolist(), strict=True):
            yield Feature(index, f"{names[index]}: {self._columns[index]['categories'][code]}", False)
        yield from (Feature(index, f"{names[index]}: gap", False) for index in self._gaps)

    def _scaled(self, values: Values, columns: Sequence[int]) -> Values:
        numbers = self._filled(values, columns)
        if not self._fitted["standardize"]:
            return numbers
        z = (numbers - self._shift[columns]) / self._scale[columns]
        return smooth_clip(np.minimum(np.maximum(z, -1e9), 1e9)) if self._is_robust else z  # the square stays finite

    def _filled(self, values: Values, columns: Sequence[int]) -> Values:
        numbers = np.take(values, columns, axis=1)
        return np.where(np.isnan(numbers), self._fill[columns], numbers)

    def _having(self, key: str) -> list[int]:
        return [index for index, column in enumerate(self._columns) if key in column]

    def _stored(self, key: str) -> NDArray[np.float64]:
        return np.array([column.get(key, np.nan) for column in self._columns], np.float64)


def look_up(table: NDArray[np.float64], codes: Values) -> Values:
    """The table's row for each code, and its last row for a gap."""
    rows = np.where(np.isnan(codes), len(table) - 1, codes).astype(np.int64)
    return np.take(np.asarray(table, like=codes), rows, axis=0)


_DATE_FEATURES = {
    "trend": ["trend"],
    "year": ["day of the year", "sine of the year", "cosine of the year"],
    "week": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "day": ["time of day", "sine of the day", "cosine of the day"],
}


def _date_blocks(seconds: Values, column: Mapping[str, Any]) -> Iterator[Values]:
    """The features of one column of dates (rows, 1), all 0 for a gap."""
    is_gap, days = np.isnan(seconds), np.floor(seconds / DAY)
    for part in column["date"]:
        if part == "week":
            yield _remainder(days + 3, 7) == np.arange(7)  # 1970 began on a Thursday
        elif part == "trend":
            yield np.where(is_gap, 0, smooth_clip((seconds - column["center"]) / column["scale"]))
        else:
            phase = _day_of_year(days) / 366 if part == "year" else (seconds - days * DAY) / DAY
            waves = np.sin(2 * np.pi * phase + np.array([0, np.pi / 2]))
            yield np.where(is_gap, 0, np.concatenate([2 * phase - 1, waves], axis=1))


def _day_of_year(days: Values) -> Values:
    """The day from 0 to 365, counted as in a leap year, so that a holiday has the same number in every year."""
    # Years that start in March end with their leap day, and repeat after 400 years, which have 146,097 days.
    day = _remainder(days + 719_468, 146_097)
    year = np.floor((day - np.floor(day / 1460) + np.floor(day / 36_524) - np.floor(day / 146_096)) / 365)
    return _remainder(day - (365 * year + np.floor(year / 4) - np.floor(year / 100)) + 60, 366)


def _remainder(x: Values, period: int) -> Values:
    return x - period * np.floor(x / period)
