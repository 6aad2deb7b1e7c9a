"""The xlsx export: a summary, then a sheet for each table."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from itertools import chain, islice
from typing import Any, BinaryIO

from openpyxl import Workbook
from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.styles import Alignment, Border, Font, PatternFill, Side
from openpyxl.utils import get_column_letter

from tierline.base.errors import InvalidRequest
from tierline.base.text import for_xml
from tierline.reports.columns import Row, label_of
from tierline.reports.selection import Selection

# Excel's limit, less the header, the total and the gap above it.
MOST_ROWS = 1_048_576 - 3
_ROWS_MEASURED = 1000
_WIDEST_COLUMN = 44
_SUMMARY_WIDTHS = {"A": 36, "B": 84}
_LINE_POINTS = 15
_HEADLINE = (
    *("tasks", "resolved", "pending", "cost_usd", "idle_cost_usd", "cost_per_resolved_usd"),
    *("loaded_cost_per_resolved_usd", "rework_rate", "rework_cost_usd", "escalation_rate"),
)
_MOST_CHARACTERS = 32767
# Excel would read _x0041_ as the letter A.
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")
_COLUMN_PLACES = 6
_MONTHS = ("month", "period", "incurred_period")
_INK = "1F3864"

Style = dict[str, Any]
_HEADER: Style = {
    "font": Font(name="Calibri", size=11, bold=True, color="FFFFFF"),
    "fill": PatternFill("solid", fgColor=_INK),
    "alignment": Alignment(wrap_text=True, vertical="center", horizontal="center"),
}
_TOTAL: Style = {
    "font": Font(name="Calibri", size=11, bold=True),
    "border": Border(top=Side("thin")),
}
_TITLE: Style = {"font": Font(name="Calibri", size=16, bold=True, color=_INK)}
_HEADING: Style = {"font": Font(name="Calibri", size=12, bold=True, color=_INK)}
_LEFT: Style = {"alignment": Alignment(horizontal="left", vertical="top", wrap_text=True)}


@dataclass(frozen=True, kw_only=True)
class ExportTable:
    """Its rows may be a stream."""

    name: str
    title: str
    about: str
    columns: Sequence[str]
    dimensions: Sequence[str]
    shown: Sequence[str]
    """These come first in a workbook, after the dimensions."""
    rows: Iterable[Row]
    row_count: int
    total: Row
    warnings: Sequence[str]
    findings: Sequence[str] = ()


def write_workbook(
    file: BinaryIO,
    tables: Sequence[ExportTable],
    selection: Selection,
    notes: list[str],
    now: datetime,
) -> None:
    """`now` is in the books' zone. Raises InvalidRequest."""
    for table in tables:
        if table.row_count > MOST_ROWS:
            raise InvalidRequest(
                f"{table.title} has {table.row_count:,} rows, and a sheet holds "
                f"{MOST_ROWS:,}; select less, as with --month or --tenant, or use --format csv"
            )
    book = Workbook(write_only=True)
    book.properties.creator = "Tierline"
    _write_summary(book.create_sheet("Summary"), tables, selection, notes, now)
    for table in tables:
        if table.row_count:
            _write_table(book.create_sheet(table.title), table, selection.currency)
    book.save(file)


def _write_summary(
    sheet: Any, tables: Sequence[ExportTable], selection: Selection, notes: list[str], now: datetime
) -> None:
    chosen = {
        "since": selection.since or "the start",
        "until": selection.until or "now",
        **selection.only,
        "local_currency": selection.currency,
        "baseline_tier": selection.baseline,
        "time_zone": str(now.tzinfo),
        "exported_at": now.replace(microsecond=0),
    }
    totals = {table.name: table.total for table in tables if table.row_count}
    cost, posted = (totals.get(name, {}) for name in ("cost", "chargeback"))
    headline = {name: cost.get(name) for name in _with_local(_HEADLINE, selection.currency)}
    for name in _with_local(["cost_usd"], selection.currency):
        headline[f"posted_{name}"] = posted.get(name)
    # Reports word one gap differently, and the first has the most to say.
    warnings: dict[str, str] = {}
    for warning in chain.from_iterable(table.warnings for table in tables):
        warnings.setdefault(warning.partition(":")[0], warning)
    findings = dict.fromkeys(chain.from_iterable(table.findings for table in tables))
    sheets = [(table.title, table.about) for table in tables if table.row_count]

    def figures(values: Mapping[str, Any]) -> list[list[Any]]:
        return [
            [
                make_cell(sheet, _label(name, selection.currency), **_LEFT),
                make_cell(sheet, value, name, _places_for([value]), **_LEFT),
            ]
            for name, value in values.items()
            if value is not None
        ]

    sections: dict[str, Sequence[Any]] = {
        "Selection": figures(chosen),
        "Totals": figures(headline),
        "Findings": list(findings),
        "Warnings": [*warnings.values(), *notes, *([] if sheets else ["Nothing matches."])],
        "Sheets": [[make_cell(sheet, words) for words in line] for line in sheets],
    }
    lines: list[Any] = [[make_cell(sheet, "Tierline cost report", **_TITLE)]]
    for heading, section in sections.items():
        if section:
            lines += [[], [make_cell(sheet, heading, **_HEADING)], *section]
    sheet.sheet_view.showGridLines = False
    _fit_to_page(sheet)
    for letter, width in _SUMMARY_WIDTHS.items():
        sheet.column_dimensions[letter].width = width
    for number, line in enumerate(lines, start=1):
        if isinstance(line, str):
            # A merged cell does not grow with its text.
            sheet.merged_cells.add(f"A{number}:B{number}")
            height = math.ceil(len(line) / sum(_SUMMARY_WIDTHS.values()))
            sheet.row_dimensions[number].height = _LINE_POINTS * min(height, 25) + 2
            line = [make_cell(sheet, line, **_LEFT)]
        sheet.append(line)


def _write_table(sheet: Any, table: ExportTable, currency: str | None) -> None:
    first = (*table.dimensions, *_with_local(table.shown, currency))
    leading = [name for name in first if name in table.columns]
    columns = list(dict.fromkeys([*leading, *table.columns]))
    rows = iter(table.rows)
    measured = list(islice(rows, _ROWS_MEASURED))
    places = {name: _places_for(row[name] for row in measured) for name in columns}
    for number, name in enumerate(columns, start=1):
        values = [table.total.get(name), *(row[name] for row in measured)]
        width = _width(_label(name, currency), values, places[name])
        sheet.column_dimensions[get_column_letter(number)].width = width
    sheet.row_dimensions[1].height = 3 * _LINE_POINTS + 2
    # More frozen columns would leave a small screen nothing to scroll.
    sheet.freeze_panes = f"{get_column_letter(min(len(table.dimensions), 3) + 1)}2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{table.row_count + 1}"
    sheet.print_title_rows = "1:1"
    _fit_to_page(sheet, pages=math.ceil(len(columns) / 14))

    sheet.append([make_cell(sheet, _label(name, currency), **_HEADER) for name in columns])
    for row in chain(measured, rows):
        sheet.append(
            [None if row[n] is None else make_cell(sheet, row[n], n, places[n]) for n in columns]
        )
    if table.total:
        # The gap keeps the total out of sorts, filters and pivot tables.
        sheet.append([])
        totals = [make_cell(sheet, table.total.get(n), n, places[n], **_TOTAL) for n in columns[1:]]
        sheet.append([make_cell(sheet, "Total", **_TOTAL), *totals])


def _label(name: str, currency: str | None) -> str:
    stem, _, last = name.rpartition("_")
    if stem and last.upper() in ("USD", currency):
        return f"{label_of(stem)} ({last.upper()})"
    return f"{label_of(stem)} ID" if last == "id" else label_of(name)


def _with_local(names: Sequence[str], currency: str | None) -> list[str]:
    suffix = f"_{currency or 'usd'}".lower()
    return list(dict.fromkeys(n for name in names for n in (name, name.replace("_usd", suffix))))


def _width(header: str, values: Sequence[Any], places: int) -> int:
    def characters(value: Any) -> int:
        if isinstance(value, Decimal):
            return len(f"${value:,.{max(places, -value.adjusted())}f}")
        if isinstance(value, datetime):
            return len("2026-03-31 17:05:00")
        if isinstance(value, int | float):
            return len(f"{value:,}" if isinstance(value, int) else f"{value:.1%}")
        return len(str(value or ""))

    # A header wraps over three lines, beside its filter's button.
    for_header = max(*map(len, header.split()), len(header) // 3 + 2) + 2
    return min(max(for_header, *map(characters, values)) + 3, _WIDEST_COLUMN)


def _fit_to_page(sheet: Any, pages: int = 1) -> None:
    sheet.sheet_properties.pageSetUpPr.fitToPage = True
    sheet.page_margins.top = sheet.page_margins.bottom = 0.4
    sheet.page_setup.orientation = "landscape"
    sheet.page_setup.fitToWidth, sheet.page_setup.fitToHeight = pages, 0


def _places_for(values: Iterable[Any]) -> int:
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
        cell.value, cell.alignment = value, _LEFT["alignment"]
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
