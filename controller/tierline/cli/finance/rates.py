"""`tierline rates`."""

from pathlib import Path

import click

from tierline.cli.display import print_listing
from tierline.cli.options import json_option
from tierline.cli.table_files import print_results, table_options
from tierline.db.migrate import open_database
from tierline.files.rates import COLUMNS, import_rates
from tierline.ledger.exchange_rates import list_rates
from tierline.reports.columns import Column
from tierline.tables.sheet import read_sheet
from tierline.tables.table import TableOptions

_WORDS = {status: status for status in ("added", "replaced", "unchanged", "refused")}


@click.group()
def rates() -> None:
    """Monthly exchange rates, for reports in a local currency."""


@rates.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Print what would change; change nothing.")
@table_options
@json_option
def import_file(file: Path, table: TableOptions, dry_run: bool, as_json: bool) -> None:
    """Import rates from a CSV, xlsx or JSON Lines file.

    Its columns are month, currency and per_usd: the currency's units for one US dollar.
    """
    sheet = read_sheet(file, COLUMNS, table)
    results = import_rates(open_database(), sheet, dry_run=dry_run)
    for row in results:
        # Spelled out, so that a rate given the wrong way round is seen.
        if row.status in ("added", "replaced") and not as_json:
            was = ", in place of {previous}" if row.status == "replaced" else ""
            click.echo(("{month}: 1 USD = {per_usd} {currency}" + was).format(**row.values))
    print_results(file, results, sheet.notes, _WORDS, dry_run=dry_run, as_json=as_json)


@rates.command("list")
@json_option
def list_all(as_json: bool) -> None:
    """Each currency's rate in each month."""
    rows = [{**rate.shown(), "closed": closed} for rate, closed in list_rates(open_database())]
    columns = ("month", "currency", Column("per_usd", "Per USD", "text"), "closed")
    when_empty = "There are no rates. Add them with `tierline rates import`."
    print_listing(rows, columns, when_empty, as_json)
