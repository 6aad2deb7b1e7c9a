"""`tierline changes`."""

import click

from tierline.auth.change_log import list_changes
from tierline.base.json_output import to_json
from tierline.base.terminal import print_table
from tierline.cli.options import config_option, json_option
from tierline.db.migrate import open_database


@click.command()
@config_option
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
    rows = list_changes(open_database(), subject, limit)
    if as_json:
        click.echo(to_json(rows, indent=2))
    elif not rows:
        click.echo("No change is logged yet.")
    else:
        print_table(
            ["when", "who", "database role", "change", "what"],
            [
                (
                    f"{row['at'].astimezone():%Y-%m-%d %H:%M:%S}",
                    row["actor"] or "(by SQL)",
                    row["database_role"],
                    f"{row['subject']} {row['action'].replace('_', ' ')}",
                    row["summary"],
                )
                for row in rows
            ],
        )
