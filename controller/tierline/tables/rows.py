"""What every format's reader gives. A bad row carries its problem, and spoils no other."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    line: int
    """The physical line on which the row starts."""
    value: Any = None
    problem: str | None = None


class BadFile(Exception):
    """No row can be trusted."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def plain_name(name: str) -> str:
    """`Order ID`, `order_id` and `orderId` are one column."""
    return re.sub(r"[\W_]+", "", name).casefold()


def is_total(cell: str) -> bool:
    return bool(re.fullmatch(r"(grand )?totals?:?", cell.strip(), re.IGNORECASE))


class ExactNumber(str):
    """A number that its file stored as one, so that its decimal mark is not in doubt."""


class BrokenCell(str):
    """A workbook's cell that shows an error, or a formula that was never calculated."""


def check_cell(cell: str) -> None:
    if isinstance(cell, BrokenCell):
        fix = "mend the formula, and save the workbook from a spreadsheet program"
        raise ValueError(f"'{cell:.60}' has no value; {fix}")


@dataclass(frozen=True)
class RowResult:
    line: int
    status: str
    problem: str | None = None
    """Set for each row that the user has to look at."""
    values: dict[str, Any] = field(default_factory=dict)
    """The row as it was read."""


def by_line(results: list[RowResult]) -> list[RowResult]:
    return sorted(results, key=lambda result: result.line)


def lines_named(lines: list[int]) -> str:
    more = f" and {len(lines) - 5} more" if len(lines) > 5 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"
