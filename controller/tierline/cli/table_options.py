"""Options of every command that reads a table file."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.options import together
from tierline.tables.table import TableOptions

reading_options = together(
    click.option("--sheet", metavar="NAME", help="The workbook's sheet."),
    click.option("--encoding", help="The file's encoding.  [default: detected]"),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="Settles 1.200."),
    click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="Settles 01/02/2026."),
)
_column_option = click.option(
    "--column",
    multiple=True,
    metavar="NAME=HEADER",
    help="Take a column from this header; NAME= leaves it out. Can be repeated.",
)


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --column to `reading_options`, and gives the command all as `table`."""

    @wraps(command)
    def with_table(**flags: Any) -> None:
        table = TableOptions(
            flags.pop("encoding"),
            flags.pop("decimal"),
            flags.pop("dates"),
            flags.pop("sheet"),
            pairs(flags.pop("column"), "--column", "NAME=HEADER"),
        )
        command(table=table, **flags)

    return _column_option(reading_options(with_table))


def pairs(values: Sequence[str], flag: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for value in values:
        name, equals, meaning = map(str.strip, value.partition("="))
        if not (name and equals):
            raise InvalidRequest(f"{flag} '{value}' is not a pair; write it as {form}")
        if found.setdefault(name, meaning) != meaning:
            raise InvalidRequest(f"{flag} gives '{name}' twice; keep one")
    return found
