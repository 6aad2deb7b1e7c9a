"""What a page is made of. Text is always escaped, and `backticks` in prose are shown as code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tierline.reports.columns import Column, Row, Table, Tone, filled, label_of

_WORDS: dict[Tone, tuple[str, ...]] = {
    "good": (
        *("completed", "resolved", "ok", "certified", "no worse", "in force", "Ready"),
        *("Within budget", "chosen", "measured", "bench"),
    ),
    "info": ("running", "judging", "edited", "testing", "canary", "given"),
    "warning": (
        *("waiting", "rejected", "timed out", "unresolved", "Will run out"),
        *("quality unknown", "example", "assumption"),
    ),
    "bad": (
        *("failed", "lost", "drifted", "worse", "Used up", "ruled out"),
        *("No worker", "Redis is away", "Failing"),
    ),
}
TONES = {word: tone for tone, words in _WORDS.items() for word in words}


@dataclass(frozen=True, kw_only=True)
class Chart(Table):
    """A table drawn, with its figures folded under it."""

    y: Sequence[str]
    """Keys of columns that have one form."""
    x: str | None = None
    """With none, the first column."""
    style: Literal["line", "bars", "stack", "ranked"] = "line"
    split: str | None = None
    """A series for each value of this key, from the one key in `y`."""
    marks: Sequence[tuple[str, Any, Any]] = ()
    """Points to pick out: label, x and y."""
    interval: tuple[str, str] | None = None
    """Keys of the low and high ends, drawn as whiskers on the first series of a line chart."""


@dataclass(frozen=True)
class Tiles:
    figures: Row
    abouts: Mapping[Column | str, str]
    """The figures to show, each with the line that goes under it."""

    @property
    def tiles(self) -> list[tuple[Column, str]]:
        columns = [Column(c, label_of(c)) if isinstance(c, str) else c for c in self.abouts]
        return list(zip(filled(columns, [self.figures]), self.abouts.values(), strict=True))


@dataclass(frozen=True)
class Notes:
    texts: Sequence[str]
    tone: Tone = "info"


@dataclass(frozen=True)
class Empty:
    title: str
    next_step: str


@dataclass(frozen=True)
class Part:
    """A template of a page's own. It may import the macros of `blocks.html`."""

    template: str
    context: Mapping[str, Any] = field(default_factory=dict)
    """Its tables can be downloaded."""


Block = Table | Tiles | Notes | Empty | Part


def badge(column: Column | str) -> Column:
    """In the tone of the cell's word."""
    column = Column(column) if isinstance(column, str) else column
    return replace(column, tone=lambda row: TONES.get(row[column.key]))


def paged(table: Table, links: Mapping[str, Any]) -> Part:
    """Links with no URL are left out."""
    return Part("product/paged.html", {"table": table, "links": links})


def tables_in(blocks: Sequence[Block]) -> dict[str, Table]:
    within = [each for b in blocks if isinstance(b, Part) for each in b.context.values()]
    return {each.id: each for each in (*blocks, *within) if isinstance(each, Table)}
