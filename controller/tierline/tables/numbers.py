"""Reads a number, or an amount of dollars, as a person or a spreadsheet writes it."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from tierline.tables.rows import ExactNumber

DecimalMark = Literal["point", "comma"]

_EXPONENT = r"([eE][+-]?\d+)?"
_FORMS: dict[DecimalMark, re.Pattern[str]] = {
    # Indian grouping, as in 1,23,456, goes with a point.
    "point": re.compile(
        r"([+-]?)([1-9]\d{0,2}(?:,\d\d)*(?:[,' ]\d{3})+|\d*)(?:\.(\d+))?" + _EXPONENT, re.ASCII
    ),
    "comma": re.compile(
        r"([+-]?)([1-9]\d{0,2}(?:[.' ]\d{3})+|\d*)(?:,(\d+))?" + _EXPONENT, re.ASCII
    ),
}
# Typeset minus signs, spaces and apostrophes, and the full-width forms of ASCII.
_TO_ASCII = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '") | {
    code + 0xFEE0: code for code in range(0x21, 0x7F)
}
_NOT_FINITE = re.compile(r"[+-]?(s?nan|inf|infinity)", re.IGNORECASE)
_DOLLARS = re.compile(r"^([-+( ]*)(?:US ?\$|USD ?\$?|\$) *| *(?:\$ ?USD?|US\$|USD|\$)(\)?)$", re.I)
_CURRENCY_CODE = re.compile(r"^-?[A-Z]{3} ?[-(]?\d|\d ?[A-Z]{3}$")


def plain_number(written: str, decimal_mark: DecimalMark | None, delimiter: str) -> str:
    """With a point and no grouping; other text is unchanged. Raises ValueError if in doubt."""
    if isinstance(written, ExactNumber):
        return str(written)
    written = written.strip()
    if _NOT_FINITE.fullmatch(written):
        raise ValueError(f"'{written}' is not a finite number; write one, or leave the cell empty")
    if not (readings := _readings(written)):
        return written
    if decimal_mark:
        if decimal_mark not in readings:
            raise ValueError(f"'{written}' does not fit --decimal {decimal_mark}; mend either")
        return readings[decimal_mark]
    # Where commas separate the cells, a point is the decimal mark.
    if delimiter == "," and "point" in readings and "," not in written:
        return readings["point"]
    if len(set(readings.values())) > 1:
        raise ValueError(
            f"'{written}' could be {readings['point']} or {readings['comma']}; "
            "give --decimal point or --decimal comma"
        )
    return next(iter(readings.values()))


def needed_marks(cells: Iterable[str]) -> set[DecimalMark]:
    """The marks without which some cell would not be a number."""
    typed = {without_dollars(cell) for cell in cells if not isinstance(cell, ExactNumber)}
    return {mark for found in map(_readings, typed) if len(found) == 1 for mark in found}


def bare_amount(written: str) -> str:
    """`($1,234.50)` is `-1,234.50`. Raises ValueError for another currency."""
    amount = without_dollars(written)
    if _CURRENCY_CODE.search(amount) or any(unicodedata.category(c) == "Sc" for c in amount):
        raise ValueError(f"'{written.strip():.60}' is not in US dollars; convert it")
    # The accounting format shows zero as a dash after the sign.
    return "0" if amount == "-" and "$" in written else amount


def without_dollars(written: str) -> str:
    """With an accountant's negative, `(5)` or `5-`, as `-5`."""
    if isinstance(written, ExactNumber):
        return written
    amount = _DOLLARS.sub(r"\1\2", written.translate(_TO_ASCII).strip()).strip()
    if negative := re.fullmatch(r"\((.+)\)|(.*\d)-|- (.+)", amount):
        return "-" + (negative[1] or negative[2] or negative[3]).strip()
    return amount


def _readings(written: str) -> dict[DecimalMark, str]:
    readings = {}
    for mark, form in _FORMS.items():
        found = form.fullmatch(written.translate(_TO_ASCII))
        if found and (found[2] or found[3]):
            sign, whole = found[1].strip("+"), re.sub(r"\D", "", found[2])
            readings[mark] = sign + whole + (f".{found[3]}" if found[3] else "") + (found[4] or "")
    return readings
