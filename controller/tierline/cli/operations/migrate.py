"""`tierline migrate`."""

import click

from tierline.config import environment
from tierline.db import migrate as migrations
from tierline.db.database import Database
from tierline.db.revisions import current_revision


@click.command()
def migrate() -> None:
    """Bring the database's schema up to this release."""
    database = Database(environment.setting(environment.DATABASE_URL))
    migrations.migrate(database)
    click.echo(f"The schema of {database.address} is at {current_revision(database)}.")
