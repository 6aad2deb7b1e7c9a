"""What became of a file's row."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RowResult:
    line: int
    status: str
    problem: str | None = None
    """Set for each row that the user has to look at."""
    values: dict[str, Any] = field(default_factory=dict)
    """The row as it was read."""


def lines_named(lines: list[int]) -> str:
    more = f" and {len(lines) - 5} more" if len(lines) > 5 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"
