"""Turns a trace's timestamps, however they are spelled, into seconds."""

import math
import re
import warnings
from datetime import UTC, datetime

from dateutil import parser

from baton.bench.rows import Row

TIMESTAMP = ("timestamp", "time", "arrival_time")

_EXAMPLE = "Write it like 2023-11-16 18:17:03.98."
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([-/.]) ?(\d{1,2})\2 ?\d{2,4}\b")
_NO_DATE = datetime(1, 1, 1)


def read_times(rows: list[Row], unit_s: float | None) -> list[float]:
    """Seconds since the earliest row. `unit_s` is what a plain number counts."""
    texts = [str(row.require(TIMESTAMP)).strip() for row in rows]
    if 2 * sum(bool(_NUMBER.fullmatch(text)) for text in texts) >= len(texts):
        numbers = list(map(_read_number, rows, texts))
        if unit_s is None and not rows[0].is_json:
            raise rows[0].error(
                f"the timestamp {texts[0]} has no unit. Pass --timed-trace-sec-multiplier: "
                "1 for seconds, 0.001 for milliseconds, 86400 for a spreadsheet's days."
            )
        earliest = min(numbers)
        return [(number - earliest) * (unit_s or 0.001) for number in numbers]
    day_first = _is_day_first(rows, texts)
    dates = [_read_date(row, text, day_first) for row, text in zip(rows, texts, strict=True)]
    if unit_s is not None:
        raise rows[0].error(
            "--timed-trace-sec-multiplier does not go with dates. Use --time-scale for the pace."
        )
    start = min(dates)
    return [(date - start).total_seconds() for date in dates]


def _read_number(row: Row, text: str) -> float:
    if _NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise row.error(f"the comma in the timestamp {text} is ambiguous. Use a point or none.")
        return number
    raise row.error(f"the timestamp {text!r:.40} is not a number, as the others are.")


def _is_day_first(rows: list[Row], texts: list[str]) -> bool:
    """Whether the file's dates put the day before the month. For a single day, it is irrelevant."""
    days: dict[tuple[int, int], tuple[Row, str]] = {}
    for row, text in zip(rows, texts, strict=True):
        if found := _DAY_AND_MONTH.match(text):
            if found[2] == ".":
                return True
            days.setdefault((int(found[1]), int(found[3])), (row, found[0]))
    day_first, month_first = (any(day[place] > 12 for day in days) for place in (0, 1))
    if day_first == month_first and len(days) > 1:
        row, text = list(days.values())[1]
        raise row.error(f"{text} could have its day or its month first. {_EXAMPLE}")
    return day_first


def _read_date(row: Row, text: str, day_first: bool) -> datetime:
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        date = _guess_date(text, day_first and bool(_DAY_AND_MONTH.match(text)))
    if date.year == _NO_DATE.year or not re.search(r"\d[:T]\d", text):
        raise row.error(f"the timestamp {text!r:.40} is not a date with a time. {_EXAMPLE}")
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _guess_date(text: str, day_first: bool) -> datetime:
    with warnings.catch_warnings(action="error"):  # It would drop a zone that it does not know.
        try:
            date: datetime = parser.parse(text, default=_NO_DATE, dayfirst=day_first)
            date.utcoffset()
        except (ValueError, OverflowError, Warning):
            return _NO_DATE
    return date
