"""Opens a table file of any format."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tierline.base.errors import InvalidRequest
from tierline.tables.file_limits import ZIP_START
from tierline.tables.json_rows import read_json_rows
from tierline.tables.rows import BadFile, Row
from tierline.tables.table import Table, read_table
from tierline.tables.text import decode, read_content

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


@dataclass(frozen=True)
class Source:
    rows: list[Row]
    table: Table | None
    """None for JSON, whose rows hold any value, and for an empty file."""
    notes: list[str]


def read_source(
    path: Path,
    expected_columns: Collection[str],
    encoding: str | None,
    sheet: str | None,
    *,
    rows_are_arrays: bool = False,
) -> Source:
    """Raises InvalidRequest for what is wrong with the whole file."""
    content = read_content(path)
    notes: list[str] = []
    try:
        if content.startswith(ZIP_START):
            # openpyxl is slow to import.
            from tierline.tables.workbook import read_workbook

            table = read_workbook(path, content, sheet, expected_columns)
        elif sheet:
            raise InvalidRequest(f"{path} is not an xlsx workbook; leave out --sheet")
        else:
            text = decode(content, encoding)
            notes = text.notes
            if _is_json(path, text.lines):
                rows = read_json_rows(text.lines, rows_are_arrays=rows_are_arrays)
                return Source(rows, None, notes)
            table = read_table(text.lines, expected_columns)
    except BadFile as error:
        raise InvalidRequest(f"{path}:{error.line}: {error}") from None
    return Source(table.rows, table, notes + table.notes) if table else Source([], None, notes)


def _is_json(path: Path, lines: list[str]) -> bool:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES + TABLE_SUFFIXES:
        return suffix in JSON_SUFFIXES
    return next(filter(None, map(str.strip, lines)), "").startswith(("{", "["))
