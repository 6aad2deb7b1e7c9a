"""Finds a table's header, and a CSV file's separator, and names each row's cells.

Each separator is tried, and the one under which a line has the most expected names gives both.
The sniffers of csv and CleverCSV cannot use those names, and find no header below a title. Of 251
files saved as people save them, they also chose another separator for 3 and for 9.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from tierline.tables.rows import BadFile, Row, plain_name
from tierline.tables.table import Table
from tierline.tables.text import DAMAGED, DAMAGED_PROBLEM

_DELIMITERS = ",;\t|"
# In a file of one column a comma is text; the csv module still wants some separator.
_NO_DELIMITER = "\x1f"
_RECORDS_SAMPLED = 50
_STRAY_QUOTE = 'a quote is not closed, or not doubled; write a " inside quoted text as ""'

csv.field_size_limit(2**31 - 1)
_reader = partial(csv.reader, strict=True, skipinitialspace=True)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: Row
    above: list[Row]
    known_columns: int
    fit: tuple[bool, int, int]


def read_csv(lines: list[str], expected_columns: Collection[str]) -> Table | None:
    """None if there is no text. The expected columns help to find the header."""
    delimiters = _DELIMITERS
    if lines and (declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', lines[0], re.IGNORECASE)):
        delimiters, lines = declared[1], ["", *lines[1:]]
    expected = set(map(plain_name, expected_columns))
    guesses = (_guess_layout(_read_records(lines, d), d, expected) for d in delimiters)
    if not (layouts := [layout for layout in guesses if layout]):
        return None
    layout = max(layouts, key=lambda layout: (layout.known_columns, layout.fit))
    _check_header(layout)
    width = len(layout.header.value)
    delimiter = layout.delimiter if width > 1 else _NO_DELIMITER
    return _table(layout, delimiter, _read_records(lines, delimiter, width))


def table_of(records: list[Row], expected_columns: Collection[str]) -> Table | None:
    """For records that need no splitting and are equally wide, such as a workbook's."""
    layout = _guess_layout(records, _NO_DELIMITER, set(map(plain_name, expected_columns)))
    return _table(layout, _NO_DELIMITER, records) if layout else None


def _table(layout: _Layout, delimiter: str, records: Iterable[Row]) -> Table:
    header = layout.header
    columns = [cell.strip() for cell in header.value]
    # In CSV, text beyond the last name is a sign of a separator that was not quoted.
    while not columns[-1] and delimiter != _NO_DELIMITER:
        columns.pop()
    rows, notes = [], _notes_on_header(layout, columns)
    for record in (record for record in records if record.line > header.line):
        # Exports that were joined end to end repeat their header.
        if record.value == header.value:
            notes.append(f"Skipped line {record.line}, which repeats the header.")
        else:
            rows.append(_name_cells(record, columns))
    named = [column for column in columns if column]
    return Table(rows, named, header.line, delimiter, notes, layout.known_columns)


def _guess_layout(records: Iterable[Row], delimiter: str, expected: set[str]) -> _Layout | None:
    records = list(islice(records, _RECORDS_SAMPLED))
    sound = [record for record in records if not record.problem]
    if not sound:
        return None

    def count_known(record: Row) -> int:
        return len(expected.intersection(map(plain_name, record.value)))

    header = max(sound, key=count_known)
    if not count_known(header):
        # A title fills one cell, where a header fills every column that the rows use.
        usual = Counter(map(_count_filled, sound)).most_common(1)[0][0]
        header = next(record for record in sound if _count_filled(record) >= min(usual, 2))
    width = len(header.value)
    fitting = sum(len(record.value) == width for record in sound if record.line >= header.line)
    splits_most_rows = width > 1 and fitting * 2 > len(records)
    # A first line that this separator splits is a header, however ragged the rows below it.
    splits_first_line = width > 1 and header is records[0]
    above = [record for record in records if record.line < header.line]
    fit = (splits_most_rows or splits_first_line, fitting, width)
    return _Layout(delimiter, header, above, count_known(header), fit)


def _count_filled(record: Row) -> int:
    return sum(bool(cell.strip()) for cell in record.value)


def _check_header(layout: _Layout) -> None:
    header = layout.header
    if DAMAGED in "".join(header.value):
        raise BadFile(header.line, DAMAGED_PROBLEM)
    if layout.known_columns or not layout.above:
        return
    # With no known column to go by, what stands above may be the real header.
    first, last = layout.above[0], layout.above[-1]
    if first.problem:
        raise BadFile(first.line, first.problem)
    is_comment = first.value[0].startswith("#")
    if len(first.value) == 1 and last.line + 1 == header.line and not is_comment:
        raise BadFile(
            first.line,
            f"'{first.value[0]:.60}' could be a title or the only column's name; "
            f"delete the title, or quote the text that holds {layout.delimiter!r}",
        )


def _notes_on_header(layout: _Layout, columns: list[str]) -> list[str]:
    notes = []
    if layout.above:
        notes.append(f"Took line {layout.header.line} as the header, and skipped all above.")
    elif not layout.known_columns:
        notes.append(f"Took line {layout.header.line} as the header: {', '.join(columns):.200}")
    if unnamed := [str(number) for number, name in enumerate(columns, start=1) if not name]:
        notes.append(f"Left out columns that have no name: number {', '.join(unnamed)}.")
    return notes


def _name_cells(record: Row, columns: list[str]) -> Row:
    if record.problem:
        return record
    cells: list[str] = record.value
    if any(DAMAGED in cell for cell in cells):
        return Row(record.line, problem=DAMAGED_PROBLEM)
    if len(cells) < len(columns):
        fix = "fill in the rest"
    elif any(cell.strip() for cell in cells[len(columns) :]):
        fix = "quote text that holds the separator"
    else:
        named = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
        return Row(record.line, named)
    count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
    return Row(record.line, problem=f"it has {count} and the header has {len(columns)}; {fix}")


def _read_records(lines: list[str], delimiter: str, width: int | None = None) -> Iterator[Row]:
    """Lists of cells, empty ones left out. It finds its place again after a stray quote.

    `width` is the header's.
    """
    start = 0
    while start < len(lines):
        reader = _reader((lines[index] for index in range(start, len(lines))), delimiter=delimiter)
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        line_count = reader.line_num
        below = lines[start + 1 : start + line_count]
        if cells is None:
            yield Row(start + 1, problem=_STRAY_QUOTE)
            # An open quote swallows the rows below it; a closed one's lines are not rows.
            if not (below and _closes_a_quote(below[-1], delimiter)):
                line_count = 1
        elif len(cells) != width and _are_rows(below, delimiter, width):
            yield Row(start + 1, problem=_STRAY_QUOTE)
            line_count = 1
        elif any(cell.strip() for cell in cells):
            yield Row(start + 1, cells)
        start += line_count


def _cells_alone(line: str, delimiter: str) -> list[str]:
    try:
        return next(_reader([line], delimiter=delimiter))
    except csv.Error:
        return []


def _closes_a_quote(line: str, delimiter: str) -> bool:
    ends_in_quote = any(cell.endswith('"') for cell in _cells_alone(line, delimiter))
    return ends_in_quote and line.count('"') % 2 == 1


def _are_rows(lines: list[str], delimiter: str, width: int | None) -> bool:
    widths = {len(_cells_alone(line, delimiter)) for line in lines if line.strip()}
    return widths == {width}
