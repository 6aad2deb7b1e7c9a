"""`tierline key`, and `tierline dashboard`, which signs in with one."""

import os

import click

from tierline.auth import keys
from tierline.auth.keys import create_key, revoke_key
from tierline.auth.rights import RIGHTS, Role
from tierline.auth.sign_ins import sign_in_link
from tierline.base.json_output import to_json
from tierline.base.terminal import print_table
from tierline.cli.options import config_option, json_option
from tierline.config import environment
from tierline.db.migrate import open_database


@click.group()
def key() -> None:
    """Make, list and revoke the keys of the API and the dashboard."""


@key.command()
@config_option
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(list(RIGHTS)), help="What it may do.")
@click.option("--tenant", metavar="NAME", help="Confine it to this tenant.")
def create(name: str, role: Role, tenant: str | None) -> None:
    """Print a new key. Only its digest is stored, so it is shown this once."""
    click.echo(create_key(open_database(), name, role, tenant))
    click.echo("Keep it now: it cannot be shown again. Clients read TIERLINE_KEY.", err=True)


@key.command("list")
@config_option
@json_option
def list_keys(as_json: bool) -> None:
    """Each key's name, role and tenant, with the revoked ones last."""
    rows = keys.list_keys(open_database())
    if as_json:
        click.echo(to_json(rows, indent=2))
    elif not rows:
        click.echo("There is only TIERLINE_ADMIN_KEY. Make others with `tierline key create`.")
    else:
        print_table(
            ["name", "role", "tenant", "created", "revoked"],
            [
                (
                    *(row["name"], row["role"], row["tenant"] or "(all)"),
                    *(
                        row[at] and f"{row[at].astimezone():%Y-%m-%d %H:%M}"
                        for at in ("created_at", "revoked_at")
                    ),
                )
                for row in rows
            ],
        )


@key.command()
@config_option
@click.argument("name")
def revoke(name: str) -> None:
    """End a key for good, with its sign-ins and its open event streams."""
    revoke_key(open_database(), name)
    click.echo(f"Revoked {name}.")


@click.command()
@config_option
def dashboard() -> None:
    """Print a link that signs you in to the dashboard, once."""
    key = os.environ.get("TIERLINE_KEY") or environment.setting(environment.ADMIN_KEY)
    click.echo(sign_in_link(open_database(), environment.setting(environment.URL), key))
