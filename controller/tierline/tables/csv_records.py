"""Splits CSV lines into records of cells, and finds its place again after a stray quote."""

import csv
from collections.abc import Iterator
from functools import partial

from tierline.tables.rows import Row

_STRAY_QUOTE = 'a quote is not closed, or not doubled; write a " inside quoted text as ""'

csv.field_size_limit(2**31 - 1)
_reader = partial(csv.reader, strict=True, skipinitialspace=True)


def read_records(lines: list[str], delimiter: str, width: int | None = None) -> Iterator[Row]:
    """Each value is a list of cells. Empty records are skipped. `width` is the header's."""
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
