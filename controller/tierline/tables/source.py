"""Opens a table file of any format."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tierline.base.errors import InvalidRequest
from tierline.tables.file_limits import ZIP_START
from tierline.tables.json_rows import read_json_rows
from tierline.tables.layout import read_csv
from tierline.tables.rows import BadFile
from tierline.tables.table import Table, TableOptions
from tierline.tables.text import decode, read_content

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


@contextmanager
def open_table(
    path: Path,
    expected_columns: Collection[str],
    options: TableOptions,
    if_empty: str,
    *,
    rows_are_arrays: bool = False,
) -> Iterator[Table]:
    """Raises InvalidRequest for what is wrong with the whole file, as for the block's BadFile."""
    try:
        table = _read(path, expected_columns, options, rows_are_arrays)
        if not (table and table.rows):
            raise InvalidRequest(f"{path} has no rows; {if_empty}")
        yield table
    except BadFile as error:
        raise InvalidRequest(f"{path}:{error.line}: {error}") from None


def _read(
    path: Path, expected_columns: Collection[str], options: TableOptions, rows_are_arrays: bool
) -> Table | None:
    content = read_content(path)
    if content.startswith(ZIP_START):
        # openpyxl is slow to import.
        from tierline.tables.workbook import read_workbook

        return read_workbook(path, content, options.sheet, expected_columns)
    if options.sheet:
        raise InvalidRequest(f"{path} is not an xlsx workbook; leave out --sheet")
    text = decode(content, options.encoding)
    if not _is_json(path, text.lines):
        table = read_csv(text.lines, expected_columns)
        return table and replace(table, notes=text.notes + table.notes)
    rows = read_json_rows(text.lines, rows_are_arrays=rows_are_arrays)
    keys = dict.fromkeys(key for row in rows if isinstance(row.value, dict) for key in row.value)
    return Table(rows, [*keys], rows[0].line if rows else 1, notes=text.notes, is_json=True)


def _is_json(path: Path, lines: list[str]) -> bool:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES + TABLE_SUFFIXES:
        return suffix in JSON_SUFFIXES
    return next(filter(None, map(str.strip, lines)), "").startswith(("{", "["))
