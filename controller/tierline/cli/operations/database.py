"""`tierline migrate`, `backup` and `restore`."""

from pathlib import Path

import click

from tierline.config import environment
from tierline.db import migrate as migrations
from tierline.db.database import Database
from tierline.db.revisions import current_revision
from tierline.local import backups


@click.command()
def migrate() -> None:
    """Bring the database's schema up to this release."""
    database = Database(environment.setting(environment.DATABASE_URL))
    migrations.migrate(database)
    click.echo(f"The schema of {database.address} is at {current_revision(database)}.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Copy the private database of `tierline up` to a file."""
    done = "Replaced" if file.exists() else "Wrote"
    backups.back_up(environment.state_dir(environment.find_config()), file, click.echo)
    click.echo(f"{done} {file}. It holds prompts and answers, so keep it private.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Discard the tasks that the project has now.")
def restore(file: Path, replace: bool) -> None:
    """Load a backup into the private database, while `tierline up` is stopped."""
    state_dir = environment.state_dir(environment.find_config())
    count = backups.restore(state_dir, file, click.echo, replace=replace)
    click.echo(f"Restored {count:,} tasks. `tierline up` goes on with those that are unfinished.")
