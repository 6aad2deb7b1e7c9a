"""`tierline changes`."""

import click

from tierline.auth.change_log import list_changes
from tierline.cli.display import print_listing
from tierline.cli.options import json_option
from tierline.db.migrate import open_database
from tierline.reports.columns import Column


@click.command()
@click.option(
    "--of",
    "subject",
    type=click.Choice(["policy", "canary", "budgets", "key"]),
    help="Only changes of this.",
)
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", default=50, show_default=True)
@json_option
def changes(subject: str | None, limit: int, as_json: bool) -> None:
    """Who changed policies, budgets and keys, newest first."""
    columns = (
        *(Column("at", "When", "time"), Column("actor", "Who", blank="(by SQL)"), "database_role"),
        Column("change", text=lambda row: f"{row['subject']} {row['action'].replace('_', ' ')}"),
        Column("summary", "What"),
    )
    rows = list_changes(open_database(), subject, limit)
    print_listing(rows, columns, "No change is logged yet.", as_json)
