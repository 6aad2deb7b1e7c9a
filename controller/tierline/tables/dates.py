"""Reads dates, times and months as people write them.

General parsers fill in what is missing, swap day and month to make a date fit, and read GMT+1 as
UTC-1. Here a cell has one meaning, or is refused.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import Literal

DateOrder = Literal["dmy", "mdy"]

# Not the calendar module's, which follow the locale.
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TIME = re.compile(
    r"(?:,? at |,? |t)(?P<hour>\d\d?)(?=:| ?[ap]\.?m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>\D.*)?$",
    re.ASCII,
)
_OFFSET = re.compile(r"(?:utc|gmt|z)? ?(?:([+-])(\d\d?)(?::?([0-5]\d))?(?: \(?[a-z ]+\)?)?)?")
_UNIX_TIME = re.compile(r"([12]\d{9})(?:(\d{3})|\.(\d+))?", re.ASCII)
_PIVOT_YEAR = 69


def read_moment(written: str, order: DateOrder | None) -> date:
    """A datetime if there is a time of day, with an offset if one is written."""
    return _settle(written, _readings(written), order)


def read_month(written: str, order: DateOrder | None) -> date:
    """The month's first day. A full date stands for its month."""
    try:
        if month := _bare_month(written):
            return month
        readings = _readings(written)
    except ValueError:
        raise ValueError(f"'{written:.60}' is not a month; write it as 2026-03") from None
    return _settle(written, {o: date(d.year, d.month, 1) for o, d in readings.items()}, order)


def proven_order(cells: Iterable[str]) -> DateOrder | None:
    """The order that some cell needs, if no other cell needs the opposite one."""
    needed: set[DateOrder] = set()
    for cell in set(cells):
        with suppress(ValueError):
            if len(readings := _readings(cell)) == 1:
                needed.update(readings)
    return needed.pop() if len(needed) == 1 else None


def _settle(written: str, readings: dict[DateOrder, date], order: DateOrder | None) -> date:
    if order:
        if order not in readings:
            raise ValueError(f"'{written:.60}' does not fit --dates {order}; mend either")
        return readings[order]
    if len(set(readings.values())) > 1:
        raise ValueError(
            f"'{written:.60}' could be {readings['dmy']:%Y-%m-%d} or {readings['mdy']:%Y-%m-%d}; "
            "give --dates dmy or --dates mdy"
        )
    return next(iter(readings.values()))


def _tidy(written: str) -> str:
    text = unicodedata.normalize("NFKC", written).casefold()
    return " ".join(re.sub("[\u2010-\u2013\u2212]", "-", text).split())


def _readings(written: str) -> dict[DateOrder, date]:
    """By order; both are the same where the order plays no part. Raises ValueError for none."""
    text = _WEEKDAY.sub("", _tidy(written))
    if unix := _UNIX_TIME.fullmatch(text):
        moment = datetime.fromtimestamp(int(unix[1]), UTC)
        moment = moment.replace(microsecond=_microseconds(unix[2] or unix[3]))
        return {"dmy": moment, "mdy": moment}
    if re.fullmatch(r"\d{8}t\d{4,6}(z|[+-][\d:]+)?", text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.upper())
            return {"dmy": moment, "mdy": moment}
    clock = _TIME.search(text)
    zone = _zone(clock["zone"], written) if clock and clock["zone"] else None
    readings: dict[DateOrder, date] = {}
    for order in ("dmy", "mdy"):
        with suppress(ValueError, OverflowError):
            day = _day(text[: clock.start()] if clock else text, order)
            readings[order] = datetime.combine(day, _time(clock), zone) if clock else day
    if not readings:
        raise ValueError(
            f"'{written:.60}' is not a date; write it as 2026-03-31 or 2026-03-31 17:05"
        )
    return readings


def _parts(text: str) -> list[str]:
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b( of\b)?", "", text)
    if not re.fullmatch(r"[0-9a-z][0-9a-z ,./-]*", text):
        return []
    return re.findall(r"\d+|[a-z]+", text)


def _day(text: str, order: DateOrder) -> date:
    if re.fullmatch(r"(19|20)\d{6}", text):
        return date.fromisoformat(text)
    first, second, third = _parts(text)
    if len(first) == 4 and first.isdigit():
        return date(int(first), _month(second), int(third))
    if first.isalpha() or (order == "mdy" and second.isdigit()):
        return date(_year(third), _month(first), int(second))
    return date(_year(third), _month(second), int(first))


def _bare_month(written: str) -> date | None:
    text = re.sub(r"^((?:19|20)\d\d)m?(\d\d)$", r"\1-\2", _tidy(written))
    if len(parts := _parts(text)) != 2:
        return None
    first, second = parts
    if len(first) == 4 and first.isdigit():
        return date(int(first), _month(second), 1)
    # Spreadsheets show a month as Mar-26, but 03/26 and 26-Mar could be days.
    if len(second) == 4 or first.isalpha():
        return date(_year(second), _month(first), 1)
    return None


def _year(digits: str) -> int:
    if len(digits) not in (2, 4):
        raise ValueError(digits)
    year = int(digits)
    return year if len(digits) == 4 else year + (1900 if year >= _PIVOT_YEAR else 2000)


def _month(part: str) -> int:
    for number, name in enumerate(_MONTHS, start=1):
        if len(part) >= 3 and name.startswith(part):
            return number
    return int(part if len(part) <= 2 else "")


def _time(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    minute, second = int(clock["minute"] or 0), int(clock["second"] or 0)
    return time(hour, minute, second, _microseconds(clock["fraction"]))


def _microseconds(fraction: str | None) -> int:
    return int((fraction or "").ljust(6, "0")[:6])


def _zone(text: str, written: str) -> timezone:
    found = _OFFSET.fullmatch(text.strip("()") if text.startswith("(") else text)
    # Names such as CST and IST mean different offsets in different countries.
    if not found or int(found[2] or 0) > 23:
        raise ValueError(f"'{written:.60}' ends in no clear time zone; write UTC, or as +01:00")
    offset = timedelta(hours=int(found[2] or 0), minutes=int(found[3] or 0))
    return timezone(-offset if found[1] == "-" else offset)
