"""Reads JSON Lines, or JSON values that are spread over lines."""

import json
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from tierline.tables.rows import BadFile, Row
from tierline.tables.text import DAMAGED, DAMAGED_PROBLEM

_VALUE_START = re.compile(r"[^\s,]")
# An array of objects or an indented object, whose lines are not rows.
_SPREAD_START = re.compile(r"\s*(\[\s*[{\r\n]|\{\s*[\r\n][ \t])")


def parse_json(written: str) -> Any:
    """Raises ValueError, also for what Python's own reader would let through."""
    try:
        return json.loads(
            written, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_unrepeated
        )
    except RecursionError:
        raise ValueError("it is nested too deeply; flatten it") from None


def json_or_text(cell: str) -> Any:
    """For where people leave the quotes off a string. Raises ValueError for broken JSON."""
    try:
        return parse_json(cell.lower() if cell in ("TRUE", "FALSE", "True", "False") else cell)
    except ValueError:
        if cell.startswith(("{", "[")):
            raise ValueError(f"""'{cell:.60}' is not JSON; write it as {{"a": 1}}""") from None
        return cell


def read_json_rows(lines: list[str], *, rows_are_arrays: bool) -> list[Row]:
    """A file that is one array gives its items, unless `rows_are_arrays`."""
    text = "".join(lines)
    line_starts = [0, *accumulate(map(len, lines))]
    try:
        spans = list(_value_spans(text, unwrap=not rows_are_arrays))
    except (ValueError, RecursionError) as error:
        is_spread = not rows_are_arrays and _SPREAD_START.match(text)
        if is_spread and isinstance(error, json.JSONDecodeError):
            line = min(bisect_right(line_starts, error.pos), len(lines))
            raise BadFile(line, f"not JSON ({error.msg}); mend it") from None
        return [_row(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    return [_row(bisect_right(line_starts, start), text[start:end]) for start, end in spans]


def _value_spans(text: str, *, unwrap: bool) -> Iterator[tuple[int, int]]:
    decoder = json.JSONDecoder()
    position, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    if unwrap and text.startswith("[", position) and decoder.raw_decode(text, position)[1] == stop:
        position, stop = position + 1, stop - 1
    while found := _VALUE_START.search(text, position, stop):
        position = decoder.raw_decode(text, found.start())[1]
        yield found.start(), position


def _row(line: int, written: str) -> Row:
    if DAMAGED in written:
        return Row(line, problem=DAMAGED_PROBLEM)
    try:
        return Row(line, parse_json(written.strip()))
    except json.JSONDecodeError as error:
        return Row(line, problem=f"not JSON ({error.msg}); write one JSON value a line")
    except ValueError as error:
        return Row(line, problem=str(error))


def _finite(written: str) -> float:
    if not math.isfinite(number := float(written)):
        raise ValueError(f"{written:.40} is not a finite number; write one, or null")
    return number


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"'{name}' is given twice; keep one")
    return fields
