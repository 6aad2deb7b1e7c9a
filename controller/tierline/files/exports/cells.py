"""A workbook's cells: typed, formatted, and never a formula."""

import re
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.styles import Alignment, Border, Font, PatternFill, Side

from tierline.base.text import for_xml

_MOST_CHARACTERS = 32767
# Excel would read _x0041_ as the letter A.
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")
_COLUMN_PLACES = 6
_MONTHS = ("month", "period", "incurred_period")
_INK = "1F3864"

Style = dict[str, Any]
HEADER: Style = {
    "font": Font(name="Calibri", size=11, bold=True, color="FFFFFF"),
    "fill": PatternFill("solid", fgColor=_INK),
    "alignment": Alignment(wrap_text=True, vertical="center", horizontal="center"),
}
TOTAL: Style = {
    "font": Font(name="Calibri", size=11, bold=True),
    "border": Border(top=Side("thin")),
}
TITLE: Style = {"font": Font(name="Calibri", size=16, bold=True, color=_INK)}
HEADING: Style = {"font": Font(name="Calibri", size=12, bold=True, color=_INK)}
LEFT: Style = {"alignment": Alignment(horizontal="left", vertical="top", wrap_text=True)}


def places_for(values: Iterable[Any]) -> int:
    """Decimal places for a column. A tinier amount in it gets more of its own."""
    needed = (_places(value, digits=3) for value in values if isinstance(value, Decimal))
    return min(max(needed, default=2), _COLUMN_PLACES)


def _places(amount: Decimal, digits: int) -> int:
    written = -int(amount.normalize().as_tuple().exponent)
    return max(2, min(written, digits - 1 - amount.adjusted(), 20))


def make_cell(sheet: Any, value: Any, name: str = "", places: int = 2, **style: Any) -> Cell:
    """`name` is the column's, which tells a month from a day and dollars from hours."""
    cell: Cell = WriteOnlyCell(sheet)
    if name in _MONTHS and isinstance(value, str):
        value = date.fromisoformat(f"{value}-01")
    if isinstance(value, bool):
        value, cell.alignment = "yes" if value else "no", Alignment(horizontal="center")
    if isinstance(value, datetime):
        cell.number_format = "yyyy-mm-dd hh:mm:ss"
        cell.value = value.replace(tzinfo=None)
    elif isinstance(value, date):
        cell.number_format = "yyyy-mm" if name in _MONTHS else "yyyy-mm-dd"
        cell.value, cell.alignment = value, LEFT["alignment"]
    elif isinstance(value, int) and "_rate" not in name:
        cell.value, cell.number_format = value, "0" if name.endswith("_id") else "#,##0"
    elif isinstance(value, int | float):
        cell.value, cell.number_format = value, "0.0%"
    elif isinstance(value, Decimal):
        symbol = '"$"' if name.endswith("_usd") else ""
        digits = f"{symbol}#,##0.{'0' * max(places, _places(value, digits=1))}"
        cell.value, cell.number_format = value, f"{digits};[Red]-{digits}"
    elif value is not None:
        cell.value = text = _fit(str(value))
        cell.data_type = "s"
        if text.lstrip().startswith(("=", "+", "-", "@", "'")):
            # So that it is still text after somebody has edited the cell.
            cell.quotePrefix = True
    for part, setting in style.items():
        setattr(cell, part, setting)
    return cell


def _fit(text: str) -> str:
    text = _LIKE_AN_ESCAPE.sub("_x005F_", for_xml(text))
    # Excel counts in UTF-16.
    if len(units := text.encode("utf-16-le")) <= 2 * _MOST_CHARACTERS:
        return text
    return units[: 2 * (_MOST_CHARACTERS - 1)].decode("utf-16-le", errors="ignore") + "\u2026"
