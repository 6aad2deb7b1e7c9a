"""What the commands that read a table file share: options, and what became of the rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json, say
from tierline.cli.options import together
from tierline.tables.rows import RowResult
from tierline.tables.table import TableOptions

reading_options = together(
    click.option("--sheet", metavar="NAME", help="The workbook's sheet."),
    click.option("--encoding", help="The file's encoding.  [default: detected]"),
    click.option(
        "--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark, as in 1.200."
    ),
    click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="The order of day and month."),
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


def print_results(
    path: Path,
    results: list[RowResult],
    notes: list[str],
    words: Mapping[str, str],
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    """`words` says each status. Exits with 1 if a row has a problem."""
    problems = [f"{path}:{row.line}: {row.problem}" for row in results if row.problem]
    for line in [*notes, *problems]:
        say(" ".join(line.splitlines()), err=True)
    counts = Counter(row.status for row in results)
    if as_json:
        rows = [
            {"line": row.line, "status": row.status, "problem": row.problem} | row.values
            for row in results
        ]
        totals = {status: counts[status] for status in words}
        print_json(totals | {"dry_run": dry_run, "notes": notes, "rows": rows})
    else:
        first = next(iter(words))
        said = (f"{counts[s]} {word}" for s, word in words.items() if counts[s] or s == first)
        summary = ", ".join(said) + "."
        if dry_run:
            summary = f"A dry run, which changed nothing: {summary}"
        elif problems:
            summary += " Mend those rows and import the file again: the others are not repeated."
        click.echo(summary)
    if problems:
        raise SystemExit(1)
