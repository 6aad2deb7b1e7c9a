"""`tierline close`."""

from datetime import date

import click

from tierline.cli.display import print_json
from tierline.cli.finance.report import print_report
from tierline.cli.options import json_option
from tierline.cli.reading import MONTH
from tierline.db.migrate import open_database
from tierline.ledger.bookkeeping import close_month
from tierline.reports.figures import counted, usd
from tierline.reports.kinds import CLOSED
from tierline.reports.report import build_report
from tierline.reports.selection import Selection


@click.command()
@click.argument("month", type=MONTH, metavar="YYYY-MM")
@click.option("--early", is_flag=True, help="Close a month that has not ended.")
@json_option
def close(month: date, early: bool, as_json: bool) -> None:
    """Freeze a month's chargeback, and keep a snapshot of its unit costs. It cannot be undone."""
    database = open_database()
    period, is_new = close_month(database, month, early=early)
    if as_json:
        return print_json(dict(period) | {"already_closed": not is_new})
    click.echo(
        f"{month:%Y-%m} {'is now' if is_new else 'was already'} closed, at "
        f"{usd(period['cost_usd'])} in {counted(period['charges'], 'charge')}. "
        "What comes later is posted in the open month."
    )
    selection = Selection(["feature"], month, month)
    if (figures := build_report(database, CLOSED, selection))["rows"]:
        click.echo("\nUnit costs of the tasks submitted in it, as they stood:")
        print_report(figures, CLOSED, selection)
        click.echo(
            "\nIts ledger also has evals, providers' differences and earlier tasks' late charges."
        )
    return None
