"""Turns a column of token counts, however they are spelled, into whole numbers.

One spelling has two readings: the mark in 12.000 or 12,000 may start decimals or group thousands.
The other cells of the column decide which.
"""

import re
from decimal import Decimal, InvalidOperation

from baton.bench.rows import Row
from baton.errors import SetupError

_MAX_COUNT = 10**8
_NUMBER = re.compile(r"[+-]?\d+(?:(?P<mark>[.,])\d*)?(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<gap>[,.'\u2019\s])\d{3}(?:(?P=gap)\d{3})*)"
    r"(?:(?!(?P=gap))(?P<mark>[.,])(?P<decimals>\d+))?"
)
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")


def read_counts(rows: list[Row], names: tuple[str, ...]) -> list[int]:
    """Each row's count, from the first of the named fields that it has."""
    values = [row.require(names) for row in rows]
    texts = [str(value).strip() for value in values]
    if texts and all(_TWO_WAYS.fullmatch(text) and text.endswith(".000") for text in texts):
        readings = f"which could be {texts[0][:-4]} or {texts[0][:-4]}000"
        raise _error(rows[0], names, f"{readings}. Write it in digits alone")
    marks = {_find_decimal_mark(text) for text in texts}
    return [
        # A number that JSON did not quote has no groups of thousands.
        _check(row, names, parse_number(_ungroup(text, marks) if isinstance(value, str) else text))
        for row, value, text in zip(rows, values, texts, strict=True)
    ]


def parse_number(text: str) -> Decimal | None:
    """The exact value of 4808, 4808.0, 4808,0 or 4.808E+03."""
    try:
        return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    except InvalidOperation:  # The exponent has more digits than a Decimal's can.
        return None


def _find_decimal_mark(text: str) -> str | None:
    """The mark that starts this number's decimals, if there can be no doubt of it."""
    found = _GROUPED.fullmatch(text) or _NUMBER.fullmatch(text)
    return found["mark"] if found else None


def _ungroup(text: str, decimal_marks: set[str | None]) -> str:
    found = _GROUPED.fullmatch(text)
    if not found or (_TWO_WAYS.fullmatch(text) and found["gap"] in decimal_marks):
        return text
    return f"{found['whole'].replace(found['gap'], '')}.{found['decimals'] or 0}"


def _check(row: Row, names: tuple[str, ...], number: Decimal | None) -> int:
    if number is None or number < 0:
        raise _error(row, names, "which is not a number of tokens")
    if number >= _MAX_COUNT:
        raise _error(row, names, f"which is too many tokens. A count must be below {_MAX_COUNT:,}")
    if number != int(number):
        raise _error(row, names, "which is not a whole number of tokens")
    return int(number)


def _error(row: Row, names: tuple[str, ...], cause: str) -> SetupError:
    name = next(name for name in names if row.get([name]) is not None)
    return row.error(f"{name} is {row.get([name])!r:.40}, {cause}.")
