"""Reads one sheet of an xlsx workbook as a table of text, like a CSV file's."""

import io
import re
import warnings
from collections.abc import Collection
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from tierline.base.errors import InvalidRequest
from tierline.tables.layout import table_of
from tierline.tables.rows import BrokenCell, ExactNumber, Row
from tierline.tables.table import Table


def read_workbook(
    path: Path, content: bytes, sheet: str | None, expected_columns: Collection[str]
) -> Table | None:
    """With no sheet named, the visible one that has the most of the expected columns."""
    try:
        with warnings.catch_warnings(action="ignore"):
            names, sheets = _read_sheets(content, sheet)
    # A damaged file raises whatever the zip or XML reader happens to meet.
    except Exception:
        raise InvalidRequest(
            f"{path} is a damaged workbook, or another kind of zip file; save it as xlsx or CSV"
        ) from None
    if sheet and not sheets:
        raise InvalidRequest(f"{path} has no sheet '{sheet}'; give one of {', '.join(names)}")
    tables = {name: t for name, rows in sheets.items() if (t := table_of(rows, expected_columns))}
    if len(tables) < 2:
        return next(iter(tables.values()), None)
    most = max(table.known_columns for table in tables.values())
    best, *rivals = (name for name, table in tables.items() if table.known_columns == most)
    if rivals:
        raise InvalidRequest(f"{path} has sheets {', '.join(tables)}; choose one with --sheet")
    note = f"Read sheet '{best}' of {', '.join(tables)}; see --sheet."
    return replace(tables[best], notes=[note, *tables[best].notes])


def _read_sheets(content: bytes, wanted: str | None) -> tuple[list[str], dict[str, list[Row]]]:
    values, formulas = (
        openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
        for data_only in (True, False)
    )
    return values.sheetnames, {
        sheet.title: _records(sheet, formulas[sheet.title])
        for sheet in values.worksheets
        if (
            sheet.title.strip().casefold() == wanted.strip().casefold()
            if wanted
            else sheet.sheet_state == "visible"
        )
    }


def _records(values: Any, formulas: Any) -> list[Row]:
    # Some programs state a sheet's size wrongly, which would cut rows off.
    values.reset_dimensions()
    formulas.reset_dimensions()
    records = []
    for line, pair in enumerate(zip(values.rows, formulas.rows, strict=True), start=1):
        cells = list(map(_text_of, *pair))
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            records.append(Row(line, cells))
    width = max((len(record.value) for record in records), default=0)
    return [Row(r.line, r.value + [""] * (width - len(r.value))) for r in records]


def _text_of(cell: Any, formula: Any) -> str:
    value = cell.value
    if value is None:
        never_calculated = formula.data_type == "f" and cell.data_type == "n"
        return BrokenCell(formula.value) if never_calculated else ""
    if cell.data_type == "e":
        return BrokenCell(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        # Spreadsheets keep 15 digits; the rest is the noise of binary fractions.
        number = str(value) if isinstance(value, int) else f"{Decimal(f'{value:.15g}'):f}"
        is_padded = re.fullmatch("0+", cell.number_format or "")
        return ExactNumber(number.zfill(len(cell.number_format)) if is_padded else number)
    if isinstance(value, datetime) and value.time() == time():
        shows_no_time = is_datetime(cell.number_format.lower()) == "date"
        return (value.date() if shows_no_time else value).isoformat()
    return value.isoformat() if isinstance(value, date | time) else unescape(str(value))
