"""What a page is made of. Text is always escaped, and `backticks` in prose are shown as code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Row = Mapping[Any, Any]
Form = Literal["text", "code", "count", "number", "usd", "percent", "ms", "time"]
Tone = Literal["info", "good", "warning", "bad"]


@dataclass(frozen=True)
class Column:
    key: str
    header: str = ""
    """Made from the key if it is left out, as is `form`."""
    form: Form | None = None
    _: KW_ONLY
    link: Callable[[Row], str | None] | None = None
    tone: Callable[[Row], Tone | None] | None = None
    """Shows the cell as a badge."""
    bar: bool = False
    """Draws a bar beside it: out of 100% for a percentage, else out of the column's largest."""
    blank: str = "\u2013"


@dataclass(frozen=True)
class Table:
    """`?download=ID` on its page gives it as CSV, with every row and every field of them."""

    id: str
    title: str
    rows: Sequence[Row]
    columns: Sequence[Column | str]
    _: KW_ONLY
    total: Row | None = None
    about: str = ""
    when_empty: str = "Nothing matches."
    most_rows: int = 50
    half: bool = False
    """Half as wide, where there is room."""


@dataclass(frozen=True)
class Chart:
    """A table drawn, with its figures folded under it."""

    table: Table
    x: str
    y: Sequence[str]
    """Keys of columns that have one form."""
    _: KW_ONLY
    style: Literal["line", "bars", "stack", "ranked"] = "line"
    split: str | None = None
    """A series for each value of this key, from the one key in `y`."""
    marks: Sequence[tuple[str, Any, Any]] = ()
    """Points to pick out: label, x and y."""
    interval: tuple[str, str] | None = None
    """Keys of the low and high ends, drawn as whiskers on the first series of a line chart."""


@dataclass(frozen=True)
class Tile:
    column: Column
    value: Any
    about: str = ""


@dataclass(frozen=True)
class Tiles:
    tiles: Sequence[Tile]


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
    tables: Sequence[Table] = ()
    """Those that it shows, so that they can be downloaded."""


Block = Table | Chart | Tiles | Notes | Empty | Part


def tables_in(blocks: Sequence[Block]) -> dict[str, Table]:
    tables = [block for block in blocks if isinstance(block, Table)]
    tables += [block.table for block in blocks if isinstance(block, Chart)]
    tables += [table for block in blocks if isinstance(block, Part) for table in block.tables]
    return {table.id: table for table in tables}
