"""Parses numbers, booleans and dates from text: JSON has no dates, and CSV has only text."""

import re
from calendar import monthrange
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

_NUMBER = re.compile(
    r"[-+]?(?=\.?\d)(0|[1-9]\d{0,38})?(\.\d*)?([eE](?:[-+]\d{1,3}|\d{1,2}))?", re.ASCII
)
_SEPARATED = re.compile(r"[-+]?\d+([,. \xa0\u202f]\d{3}){0,12}([,.]\d+)?")
_TIMESTAMP = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)"
    r"(?:[T ](\d\d?)(:\d\d(?::\d\d)?|(?<=T\d\d)(?![.,]))"
    r"(?:[.,](\d+))? ?(?:Z|UTC|([-+]\d\d(?::?\d\d){0,2}))?)?",
    re.ASCII | re.IGNORECASE,
)
_MONTH = re.compile(r"(\d{4})(?:[-/](\d\d?))?", re.ASCII)
_YEAR_LAST = re.compile(r"\d\d?([-/.])\d\d?\1\d{4}\b")
_SPELLING = re.compile(r"\s*+(?:[-+.\d][-+.,:/\d\sCETUZcetuz]*+|(?i:true|false)\s*+)?")
_EPOCH, _SECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(seconds=1)
_DAY_NANOSECONDS = 86_400 * 10**9

may_spell = _SPELLING.fullmatch  # a quick test, passed by blank text and all that is read here
# How programs write timestamps. `read_instants` reads these several times faster.
is_usual_timestamp = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[-+]\d\d:\d\d)?)?", re.ASCII
).fullmatch


class Period(NamedTuple):
    """Inclusive bounds, in nanoseconds since 1970. A date spans a day."""

    first: int
    last: int


def read_number(text: str) -> int | float | None:
    """Digits with a leading zero, such as 007, are a code and not a number."""
    if not (found := _NUMBER.fullmatch(text)):
        return None
    return float(text) if found[2] or found[3] else int(text)


def read_code(text: str) -> int | None:
    """Returns the value by which a code such as 007 is compared in a range."""
    return int(text) if len(text) < 40 and text.isascii() and text.isdigit() else None


def has_year_last(text: str) -> bool:
    """Whether it is a date such as 03/01/2025, whose value depends on the locale."""
    return bool(_YEAR_LAST.match(text))


def has_separators(text: str) -> bool:
    """Whether it is a number such as 1,234 or 12,5, whose value depends on the locale."""
    return bool(_SEPARATED.fullmatch(text)) and not text.replace(".", "", 1).lstrip("+-").isdigit()


def read_boolean(text: str) -> bool | None:
    return {"true": True, "false": False}.get(text.lower()) if len(text) <= 5 else None


def read_period(text: str) -> Period | None:
    """A date, or a time with no offset, is in UTC."""
    if not (found := _TIMESTAMP.fullmatch(text)):
        return None
    year, month, day, hour, rest, fraction, offset = found.groups("")
    date = f"{year}-{month:0>2}-{day:0>2}"
    try:
        moment = datetime.fromisoformat(f"{date}T{hour:0>2}{rest}{offset or 'Z'}")
    except ValueError:
        return None
    first = (moment - _EPOCH) // _SECOND * 10**9 + int(f"{fraction:0<9.9}")
    return Period(first, first if hour else first + _DAY_NANOSECONDS - 1)


def read_instants(texts: Iterable[str]) -> list[int]:
    """The starts of usual timestamps' periods. A day that does not exist is a ValueError."""
    naive, unit = _EPOCH.replace(tzinfo=None), timedelta(microseconds=1)
    moments = map(datetime.fromisoformat, texts)
    return [(each - (_EPOCH if each.tzinfo else naive)) // unit * 1000 for each in moments]


def read_month(text: str) -> Period | None:
    """Parses 2025-03 as that whole month, or 2025 as that whole year."""
    found = _MONTH.fullmatch(text)
    if not found or not (start := read_period(f"{found[1]}-{found[2] or 1}-1")):
        return None
    months = [int(found[2])] if found[2] else range(1, 13)
    days = sum(monthrange(int(found[1]), month)[1] for month in months)
    return Period(start.first, start.first + days * _DAY_NANOSECONDS - 1)
