"""`tierline key`."""

import click

from tierline.auth.rights import RIGHTS, Role
from tierline.cli.options import config_option, json_option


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
    from tierline.auth.keys import create_key
    from tierline.db.migrate import open_database

    click.echo(create_key(open_database(), name, role, tenant))
    click.echo("Keep it now: it cannot be shown again. Clients read TIERLINE_KEY.", err=True)


@key.command("list")
@config_option
@json_option
def list_keys(as_json: bool) -> None:
    """Each key's name, role and tenant, with the revoked ones last."""
    from tierline.auth import keys
    from tierline.base.json_output import to_json
    from tierline.base.terminal import print_table
    from tierline.db.migrate import open_database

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
    from tierline.auth.keys import revoke_key
    from tierline.db.migrate import open_database

    revoke_key(open_database(), name)
    click.echo(f"Revoked {name}.")
