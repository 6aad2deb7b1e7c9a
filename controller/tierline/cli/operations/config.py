"""`tierline config`."""

import click

from tierline.db.migrate import one_start_at_a_time, open_database
from tierline.project.project import Project
from tierline.server.startup import force_config


@click.group()
def config() -> None:
    """Put a project's config into force on purpose."""


@config.command()
def apply() -> None:
    """Put this folder's prices, caps, policy and other settings into force, even if older.

    A newer config needs only a restart.
    """
    project = Project()
    project.check()
    database = open_database()
    with one_start_at_a_time(database):
        force_config(database, project)
    click.echo(f"Now in force: {project.path}. Restart the runners and the API to follow it.")
