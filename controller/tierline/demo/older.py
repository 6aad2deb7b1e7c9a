"""Readies a folder from before the learned tier, whose database no migration can bring up."""

from pathlib import Path

import click
import psycopg

from tierline.config import environment
from tierline.demo.setup import HEADER
from tierline.local.datadir import find_data_dir
from tierline.local.servers import PrivateServers

_IS_TOO_OLD = (
    "SELECT to_regnamespace('tierline') IS NOT NULL AND to_regclass('tierline.learners') IS NULL"
)


def set_old_database_aside(folder: Path) -> None:
    """Call it before the config is written anew: the old one spares newer folders this start."""
    config_path = folder / "tierline.yaml"
    try:
        config = config_path.read_text(errors="replace")
    except OSError:
        return
    state_dir = environment.state_dir(config_path)
    if not config.startswith(HEADER) or "\nlearning:" in config or not find_data_dir(state_dir):
        return
    with PrivateServers(state_dir, redis=False) as servers:
        with psycopg.connect(servers.database_url) as old:
            if old.execute(_IS_TOO_OLD).fetchone() != (True,):
                return
        with psycopg.connect(servers.database_url, dbname="postgres", autocommit=True) as admin:
            admin.execute("ALTER DATABASE tierline RENAME TO tierline_before")
            admin.execute("CREATE DATABASE tierline")
    click.echo(
        "This folder's database is from an older Tierline, and is kept as `tierline_before`.\n"
        "Reports and a paid API's cap count from this run on.\n"
    )
