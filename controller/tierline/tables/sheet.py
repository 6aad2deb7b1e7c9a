"""Reads the columns that a command wants from a CSV, xlsx or JSON Lines file, as typed values."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from tierline.base.errors import InvalidRequest
from tierline.tables.json_rows import json_or_text
from tierline.tables.numbers import bare_amount
from tierline.tables.rows import (
    BadFile,
    ExactNumber,
    Row,
    RowResult,
    by_line,
    check_cell,
    is_total,
    plain_name,
)
from tierline.tables.source import open_table
from tierline.tables.table import Spelling, Table, TableOptions

Kind = Literal["text", "number", "money", "moment", "month", "json"]

_NUMBER = re.compile(r"-?\d{0,30}\.?\d{1,40}(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
# What databases and data frames write for no value. In a text column it may be meant.
_NO_VALUE = ("", "null", "none", "n/a", "na", "\\n", "-")
_FIX = "name its header with --column {}=HEADER"


@dataclass(frozen=True)
class Column:
    """By kind, a value is:

    text: a trimmed str. number, money (US dollars): a Decimal. month: the date of its first day.
    moment: a datetime, naive unless an offset is written, or a date if no time is. json: any JSON
    value; a cell that is not JSON is its text.
    """

    name: str
    kind: Kind = "text"
    aliases: Sequence[str] = ()
    """Other headers for it, best first. Case, spaces and punctuation play no part."""
    required: bool = False
    """The file must have the column, and each row a value in it."""


@dataclass(frozen=True)
class Sheet:
    rows: list[RowResult]
    """The sound ones. An empty cell or an absent column has the value None."""
    problems: list[RowResult]
    """The others, as refused."""
    notes: list[str]
    """What reading guessed or left out, for the user to see."""
    headers: dict[str, str]
    """By column name, the header that was found for it."""


def read_sheet(
    path: Path,
    columns: Sequence[Column],
    options: TableOptions,
    alternatives: Sequence[Sequence[str]] = (),
) -> Sheet:
    """Raises InvalidRequest for what is wrong with the whole file, such as having no rows.

    The file must have at least one column of each group of names in `alternatives`.
    """
    wanted = _wanted_headers(columns, options)
    expected = [header for headers in wanted.values() for header in headers]
    with open_table(path, expected, options, "export it again, with its header and rows") as table:
        if len(table.rows) > 1 and _is_total(table.rows[-1]):
            table.skip_total()
        records = [_with_plain_names(row) for row in table.rows]
        sound = [record for record in records if not record.problem]
        problems = [RowResult(r.line, "refused", r.problem) for r in records if r.problem]
        if problems and not table.columns:
            raise BadFile(problems[0].line, str(problems[0].problem))
        headers = _match_headers(table, columns, wanted, options)
        for names in alternatives:
            if not headers.keys() & names:
                raise table.no_column("' or '".join(names), _FIX.format(names[0]))

    keys = {name: plain_name(header) for name, header in headers.items()}
    if unused := ", ".join(h for h in table.columns if plain_name(h) not in keys.values()):
        table.notes.append(
            f"Left out columns: {unused:.300}. To use one, give --column NAME=HEADER."
        )
    spellings = {
        name: table.spelling([_as_cell(record.value.get(key)) for record in sound], options)
        for name, key in keys.items()
    }
    rows = []
    for record in sound:
        values: dict[str, Any] = dict.fromkeys(wanted)
        try:
            for column in (column for column in columns if column.name in keys):
                value = record.value.get(keys[column.name])
                if column.kind != "json" or not table.is_json:
                    value = _read(column, headers[column.name], value, spellings[column.name])
                values[column.name] = value
        except ValueError as error:
            problems.append(RowResult(record.line, "refused", str(error)))
        else:
            rows.append(RowResult(record.line, "sound", None, values))
    return Sheet(rows, by_line(problems), table.notes, headers)


def _wanted_headers(columns: Sequence[Column], options: TableOptions) -> dict[str, list[str]]:
    names = {plain_name(column.name): column.name for column in columns}
    taken = set(map(plain_name, options.headers.values()))
    wanted = {
        column.name: [h for h in (column.name, *column.aliases) if plain_name(h) not in taken]
        for column in columns
    }
    for name, header in options.headers.items():
        if plain_name(name) not in names:
            raise InvalidRequest(f"--column cannot set '{name}'; name one of {', '.join(wanted)}")
        wanted[names[plain_name(name)]] = [header] if header else []
    return wanted


def _match_headers(
    table: Table, columns: Sequence[Column], wanted: dict[str, list[str]], options: TableOptions
) -> dict[str, str]:
    headers: dict[str, str] = {}
    for column in columns:
        candidates = wanted[column.name]
        is_mapped = bool(candidates) and candidates[0] in options.headers.values()
        if found := next(filter(None, map(table.header_for, candidates)), None):
            headers[column.name] = found
        elif column.required or is_mapped:
            sought = candidates[0] if is_mapped else column.name
            raise table.no_column(sought, _FIX.format(column.name))
    return headers


def _with_plain_names(row: Row) -> Row:
    if row.problem:
        return row
    if not isinstance(row.value, dict):
        return Row(row.line, problem='it is not an object; write it as {"column": "value"}')
    return Row(row.line, {plain_name(name): value for name, value in row.value.items()})


def _is_total(row: Row) -> bool:
    cells = map(_as_cell, row.value.values() if isinstance(row.value, dict) else ())
    return is_total(next(filter(str.strip, cells), ""))


def _as_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    written = json.dumps(value)
    return ExactNumber(written) if type(value) in (int, float) else written


def _read(column: Column, header: str, value: Any, spelling: Spelling) -> Any:
    cell = _as_cell(value)
    if cell.strip().casefold() in (("",) if column.kind in ("text", "json") else _NO_VALUE):
        if column.required:
            raise ValueError(f"'{header}' is empty; fill it in")
        return None
    try:
        check_cell(cell)
        if isinstance(value, list | dict):
            raise ValueError(f"{cell:.60} is not text or a number; make it one")
        return _typed(column.kind, cell, spelling)
    except ValueError as error:
        raise ValueError(f"{header}: {error}") from None


def _typed(kind: Kind, cell: str, spelling: Spelling) -> Any:
    match kind:
        case "text":
            return cell.strip()
        case "number" | "money":
            number = spelling.number(bare_amount(cell) if kind == "money" else cell)
            # OpenAI's bills write zero as 0E-6176.
            number = re.sub(r"^0[eE][+-]?\d+$", "0", number)
            if not _NUMBER.fullmatch(number):
                raise ValueError(f"'{cell.strip():.60}' is not a number; write it as 1234.5")
            return Decimal(number)
        case "moment":
            return spelling.moment(cell)
        case "month":
            return spelling.month(cell)
        case "json":
            return json_or_text(cell.strip())
