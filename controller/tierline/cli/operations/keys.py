"""`tierline key`, `dashboard`, which signs in with one, and `changes`, which names its user."""

import os

import click

from tierline.auth import keys
from tierline.auth.change_log import list_changes
from tierline.auth.keys import sign_in_link
from tierline.auth.rights import RIGHTS, Role
from tierline.cli.display import print_listing
from tierline.cli.options import json_option
from tierline.config import environment
from tierline.db.migrate import open_database
from tierline.reports.columns import Column


@click.group()
def key() -> None:
    """Make, list and revoke the keys of the API and the dashboard."""


@key.command()
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(list(RIGHTS)), help="What it may do.")
@click.option("--tenant", metavar="NAME", help="Confine it to this tenant.")
def create(name: str, role: Role, tenant: str | None) -> None:
    """Print a new key. Only its digest is stored, so it is shown this once."""
    click.echo(keys.create_key(open_database(), name, role, tenant))
    click.echo("Keep it now: it cannot be shown again. Clients read TIERLINE_KEY.", err=True)


@key.command("list")
@json_option
def list_keys(as_json: bool) -> None:
    """Each key's name, role and tenant, with the revoked ones last."""
    columns = ("name", "role", Column("tenant", blank="(all)"), "created_at", "revoked_at")
    when_empty = "There is only TIERLINE_ADMIN_KEY. Make others with `tierline key create`."
    print_listing(keys.list_keys(open_database()), columns, when_empty, as_json)


@key.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End a key for good, with its sign-ins and its open event streams."""
    keys.revoke_key(open_database(), name)
    click.echo(f"Revoked {name}.")


@click.command()
def dashboard() -> None:
    """Print a link that signs you in to the dashboard, once."""
    key = os.environ.get("TIERLINE_KEY") or environment.setting(environment.ADMIN_KEY)
    click.echo(sign_in_link(open_database(), environment.setting(environment.URL), key))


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
