"""Parses dates and times of day to seconds since 1970."""

import calendar
import datetime
import functools
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.data.tables.table import Table

DAY = 86_400

_EPOCH = datetime.date(1970, 1, 1).toordinal()
_MAX_LENGTH = 80
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: month for month, name in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
_CLOCK_START = re.compile(r"(?<!\d)\d\d?(?::\d\d| ?[AaPp]\.?[Mm]\b)")
_CLOCK = re.compile(
    r"(\d\d?)(?::([0-5]\d)(?::((?:[0-5]\d|60)(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:([-+])(\d\d?):?([0-5]\d)?)?"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+")
_YEAR, _NAME, _ORDINAL = r"(?P<year>\d{4}|\d\d)", r"(?P<month>[a-z]+)\.?", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_EITHER_ORDER = re.compile(rf"(?P<day>\d\d?)([-/.]) ?(?P<month>\d\d?)\2 ?{_YEAR}")
_ONE_ORDER = [
    re.compile(pattern)
    for pattern in (
        r"(?P<year>\d{4})([-/. ])(?P<month>\d\d?|[a-z]+)\2(?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
        rf"{_ORDINAL}[-/. ]*(?:of )?{_NAME}[-/, ]*{_YEAR}",
        rf"{_NAME}[-/ ]*{_ORDINAL}[-/, ]+{_YEAR}",
        r"(?P<year>\d{4})[-/ ](?P<month>\d\d?|[a-z]+)",
        r"(?P<month>\d\d?|[a-z]+\.?)[-/, ]+(?P<year>\d{4})",
    )
]


def read_dates(
    table: Table, position: int, texts: Sequence[str], day_first: bool | None
) -> tuple[NDArray[np.float64], bool | None]:
    """Return a column's seconds since 1970, and whether the day comes first if that is known.

    A time with a zone is converted to UTC, a time alone falls on the first day of 1970, and "" gives NaN.
    """
    distinct = [text for text in dict.fromkeys(texts) if text]
    both = _readings(distinct)
    invalid = np.isnan(both)

    def cell(wrong: ArrayLike) -> tuple[int, str]:
        text = distinct[int(np.argmax(wrong))]
        return texts.index(text), f"{text!r:.60}"

    if (neither := invalid.all(axis=1)).any():
        row, text = cell(neither)
        fix = "Correct it, or list it in missing_values= if it marks a gap."
        raise table.error(row, position, f"{text} is not a date or a time, such as 2024-03-31 14:30. {fix}")
    if day_first is None and invalid.any():
        day_first = not invalid[invalid.any(axis=1).argmax(), 1]
    if day_first is None and (differs := both[:, 0] != both[:, 1]).any():
        row, text = cell(differs)
        problem = f"{text} is ambiguous: no date in the column shows whether the day or the month comes first."
        raise table.error(row, position, f"{problem} Pass day_first=True or day_first=False.")
    order = int(bool(day_first))
    if invalid[:, order].any():
        row, text = cell(invalid[:, order])
        found, usual = ("month", "day") if day_first else ("day", "month")
        problem = f"{text} has the {found} first, but the column is read with the {usual} first."
        raise table.error(row, position, f"{problem} Write it in one way, and name that with day_first=.")
    seconds = dict(zip(distinct, both[:, order].tolist(), strict=True)) | {"": math.nan}
    return np.fromiter(map(seconds.__getitem__, texts), np.float64, len(texts)), day_first


def is_date(text: str) -> bool:
    """Whether the text is a date or a time, with either the day or the month first."""
    return not np.isnan(_readings([text])).all()


def date_parts(seconds: NDArray[np.float64]) -> list[str]:
    """Return what a column of dates can tell: its "trend", and its place in the "year", the "week" and the "day"."""
    known = seconds[~np.isnan(seconds)]
    days = np.unique(known // DAY)
    has_days = bool(np.any(np.abs(days) > 1))  # a zone can move a time alone to the day before or after
    months = days.astype(np.int64).astype("datetime64[D]").astype("datetime64[M]")
    # Monthly figures are dated on one day of each month, whose weekday means nothing.
    is_monthly = len(np.unique(months)) == len(days)
    varies = {"trend": has_days, "year": has_days, "week": has_days and not is_monthly}
    return [part for part, is_used in (varies | {"day": not has_days or np.ptp(known % DAY) > 0}).items() if is_used]


def _readings(texts: Iterable[str]) -> NDArray[np.float64]:
    """Each text's seconds with the month first and with the day first, or NaN, as (texts, 2)."""
    day_of, time_of = functools.cache(_day), functools.cache(_time)  # many moments share few days and times
    days, times = [], []
    for text in texts:
        clock = _CLOCK_START.search(text) if len(text) <= _MAX_LENGTH else None
        start = clock.start() if clock else len(text)
        days.append(day_of(text[:start]))
        times.append(time_of(text[start:]) if clock else 0.0)
    return np.array(days, np.float64).reshape(-1, 2) + np.array(times, np.float64)[:, np.newaxis]


def _day(text: str) -> tuple[float, float]:
    """The start of a day, with the month first and with the day first."""
    if not text:
        return 0, 0
    if len(text) > _MAX_LENGTH:
        return math.nan, math.nan
    text = _WEEKDAY.sub("", " ".join(text.removesuffix("T").lower().split())).removesuffix(" at").rstrip(",_")
    if match := _EITHER_ORDER.fullmatch(text):
        year, first, second = match["year"], match["day"], match["month"]
        return _midnight(year, first, second), _midnight(year, second, first)
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _ONE_ORDER)), None)
    start = _midnight(**match.groupdict()) if match else math.nan
    return start, start


def _midnight(year: str, month: str, day: str = "1") -> float:
    # Two-digit years stand for 1969 to 2068, as in POSIX.
    full_year = int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
    number = int(month) if month.isdecimal() else _MONTHS.get(month.rstrip("."), 0)
    if not (full_year and 1 <= number <= 12 and 1 <= int(day) <= calendar.monthrange(full_year, number)[1]):
        return math.nan
    return (datetime.date(full_year, number, int(day)).toordinal() - _EPOCH) * DAY


def _time(text: str) -> float:
    """The seconds from midnight in UTC to a time of day."""
    if not (match := _CLOCK.fullmatch(text.lower())):
        return math.nan
    hour, minute, second, half, sign, zone_hours, zone_minutes = match.groups("0")
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "p")
    seconds = 3600 * hours + 60 * int(minute) + float(second.replace(",", "."))
    if seconds > DAY or (half != "0" and int(hour) > 12):
        return math.nan
    return seconds - (-60 if sign == "-" else 60) * (60 * int(zone_hours) + int(zone_minutes))
