"""How figures, tables and progress look in a terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tierline.base.text import for_terminal

if TYPE_CHECKING:
    from rich.progress import Progress


def harmless(text: object) -> str:
    """Users' and models' text must not be able to drive the terminal."""
    return for_terminal(str(text))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], unbroken: str | None = None
) -> None:
    """A header that starts with `>` is aligned right. Cells are never cut short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(
            header.removeprefix(">"),
            justify="right" if header.startswith(">") else "left",
            overflow="fold",
            no_wrap=header == unbroken,
        )
    for row in rows:
        table.add_row(*(Text("" if cell is None else harmless(cell)) for cell in row))
    Console(width=table_width()).print(table)


def print_diff(lines: Iterable[str]) -> None:
    for line in lines:
        click.secho(harmless(line), fg={"-": "red", "+": "green"}.get(line[:1]))


def table_width() -> int:
    return Console().width if sys.stdout.isatty() else 400


def progress_bars() -> "Progress":
    """On standard error. Off a terminal, it prints only each bar's last state."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )
