"""Opens a table file of any format."""

import io
import sys
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from tierline.base.errors import InvalidRequest
from tierline.tables.json_rows import read_json_rows
from tierline.tables.layout import read_csv
from tierline.tables.rows import BadFile
from tierline.tables.table import Table, TableOptions
from tierline.tables.text import decode

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
MAX_FILE_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_BATCH_ROWS = 1_000_000
_ZIP_START = b"PK\x03\x04"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
    b"PAR1": "a Parquet file",
}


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
    if content.startswith(_ZIP_START):
        # openpyxl is slow to import.
        from tierline.tables.workbook import read_workbook

        return read_workbook(path, content, options.sheet, expected_columns)
    if options.sheet:
        raise InvalidRequest(f"{path} is not an xlsx workbook; leave out --sheet")
    lines, notes = decode(content, options.encoding)
    if not _is_json(path, lines):
        table = read_csv(lines, expected_columns)
        return table and replace(table, notes=notes + table.notes)
    rows = read_json_rows(lines, rows_are_arrays=rows_are_arrays)
    keys = dict.fromkeys(key for row in rows if isinstance(row.value, dict) for key in row.value)
    return Table(rows, [*keys], rows[0].line if rows else 1, notes=notes, is_json=True)


def _is_json(path: Path, lines: list[str]) -> bool:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES + TABLE_SUFFIXES:
        return suffix in JSON_SUFFIXES
    return next(filter(None, map(str.strip, lines)), "").startswith(("{", "["))


def read_content(path: Path) -> bytes:
    """`-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}; check the path") from None
    for start, what in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise InvalidRequest(f"{path} is {what}; save it as CSV, JSON Lines or plain xlsx")
    if problem := _size_problem(content):
        raise InvalidRequest(f"{path} {problem}; split it")
    return content


def _size_problem(content: bytes) -> str | None:
    """Found before anything is parsed. `content` may stop one byte past the limit."""
    too_large = f"over {MAX_FILE_BYTES >> 20} MiB"
    if len(content) > MAX_FILE_BYTES:
        return f"is {too_large}"
    if content.startswith(_ZIP_START):
        return f"unpacks to {too_large}" if _unpacked_bytes(content) > MAX_FILE_BYTES else None
    lines = max(content.count(b"\n"), content.count(b"\r"))
    return f"has over {MAX_LINES:,} lines" if lines > MAX_LINES else None


def _unpacked_bytes(content: bytes) -> int:
    """A damaged workbook counts as empty, and is left for its reader to name."""
    with (
        suppress(OSError, zipfile.BadZipFile, ValueError, NotImplementedError),
        zipfile.ZipFile(io.BytesIO(content)) as workbook,
    ):
        # zipfile gives no more of a part than its declared size.
        return sum(part.file_size for part in workbook.infolist())
    return 0
