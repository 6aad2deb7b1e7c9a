"""`tierline finance-role`."""

import re

import click

from tierline.base.errors import InvalidRequest
from tierline.db.migrate import open_database
from tierline.ledger.finance_role import create_finance_role


@click.command("finance-role")
@click.argument("name", default="tierline_finance")
@click.option("--new-password", is_flag=True, help="Replace the password of a role made before.")
def finance_role(name: str, new_password: bool) -> None:
    """Make a Postgres login that reads `finance` and sees no prompt, and print its URL."""
    if not re.fullmatch(r"[\w.-]{1,63}", name, re.ASCII):
        raise InvalidRequest(f"'{name}' cannot name a role; use up to 63 letters, digits and _")
    click.echo(create_finance_role(open_database(), name, new_password=new_password))
