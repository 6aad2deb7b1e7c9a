"""`tierline policy status`."""

import click

from tierline.cli.options import config_option, json_option
from tierline.cli.policy.sources import Sources
from tierline.cli.policy.status_view import print_status


@click.command()
@config_option
@click.option("--tenant", help="Only this tenant's floors.")
@json_option
def status(tenant: str | None, as_json: bool) -> None:
    """Show each floor's evidence, and about how many more labels it needs."""
    sources = Sources()
    print_status(sources.database, sources.stored(None), tenant, as_json=as_json)
