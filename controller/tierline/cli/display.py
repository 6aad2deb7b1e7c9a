"""How commands print: text, JSON, labelled lines and tables."""

import sys
from collections.abc import Iterable, Sequence

import click

from tierline.base.json_output import to_json
from tierline.base.terminal import harmless, print_table
from tierline.reports.columns import DASH, Column, Columns, Row, Table, filled

_BAR_CELLS = 10


def say(text: object = "", *, err: bool = False) -> None:
    click.echo(harmless(text), err=err)


def print_json(value: object) -> None:
    click.echo(to_json(value, indent=2))


def print_result(value: object, text: str, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        say(text)


def print_paragraph(lines: Sequence[str]) -> None:
    if lines:
        say("\n".join(["", *lines]))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Leaves out those that are empty."""
    for label, text in fields:
        if text:
            say(f"{label:<10}{text}")


def print_listing(rows: Sequence[Row], columns: Columns, when_empty: str, as_json: bool) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_rows(rows, columns)
    else:
        say(when_empty)


def print_section(table: Table) -> None:
    click.secho(harmless(table.title), bold=True)
    say(table.about)
    print_rows(table.rows, table.columns)


def print_rows(
    rows: Sequence[Row], columns: Columns, total: Row | None = None, title: str = ""
) -> None:
    """Prints nothing for no rows. A column of `code` is kept unbroken, for copying."""
    if not rows:
        return
    laid_out = filled(columns, rows)
    headers = [">" * c.is_numeric + _lowered(c.header.strip()) for c in laid_out]
    lines = [[_cell(column, row, rows) for column in laid_out] for row in rows]
    if total and len(rows) > 1:
        lines.append(["total", *(_cell(c, total) if c.key in total else "" for c in laid_out[1:])])
    if title:
        say(f"\n{title}:")
    codes = (header for header, c in zip(headers, laid_out, strict=True) if c.form == "code")
    print_table(headers, lines, unbroken=next(codes, None))


def can_draw() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def _lowered(header: str) -> str:
    return header[:1].lower() + header[1:]


def _cell(column: Column, row: Row, among: Sequence[Row] = ()) -> str:
    text = "-" if (shown := column.shown(row)) == DASH else shown
    if not (column.bar and among and row[column.key] is not None):
        return text
    cells = round(column.bar_share(row, among) * _BAR_CELLS)
    full, empty = ("\u2588", "\u00b7") if can_draw() else ("#", ".")
    return f"{text} {full * cells}{empty * (_BAR_CELLS - cells)}"
