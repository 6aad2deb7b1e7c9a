"""`tierline backup` and `tierline restore`."""

from pathlib import Path

import click

from tierline.config import environment
from tierline.local import backups
from tierline.local.backups import back_up


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Copy the private database of `tierline up` to a file."""
    done = "Replaced" if file.exists() else "Wrote"
    back_up(environment.state_dir(environment.find_config()), file, click.echo)
    click.echo(f"{done} {file}. It holds prompts and answers, so keep it private.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Discard the tasks that the project has now.")
def restore(file: Path, replace: bool) -> None:
    """Load a backup into the private database, while `tierline up` is stopped."""
    state_dir = environment.state_dir(environment.find_config())
    count = backups.restore(state_dir, file, click.echo, replace=replace)
    click.echo(f"Restored {count:,} tasks. `tierline up` goes on with those that are unfinished.")
