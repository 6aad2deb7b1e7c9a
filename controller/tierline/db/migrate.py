"""Brings the database's schema up to this release, or says why it cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import psycopg
from sqlalchemy import Connection, text
from sqlalchemy.exc import OperationalError, ProgrammingError

from tierline.base.errors import ConfigError
from tierline.config import environment
from tierline.db.database import Database
from tierline.db.revisions import current_revision, known_revisions, require_current_schema
from tierline.db.snapshot import unreachable

# Any fixed number; it keeps two processes that start together from doing the same work.
_START_LOCK = 0x7469_6572


def open_database(config_path: Path | None = None, *, check_connections: bool = True) -> Database:
    """The project's database, once its schema is known to be this release's."""
    url = environment.setting(environment.DATABASE_URL, config_path)
    database = Database(url, check_connections=check_connections)
    require_current_schema(database)
    return database


@contextmanager
def one_start_at_a_time(database: Database) -> Iterator[Connection]:
    """A transaction that holds the lock. Raises Unavailable."""
    transactional = database.engine.execution_options(isolation_level="READ COMMITTED")
    try:
        with transactional.begin() as connection:
            # So that a process which freezes here does not keep all others from starting.
            connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = '2min'"))
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_START_LOCK})"))
            yield connection
    except (OperationalError, psycopg.OperationalError) as error:
        raise unreachable(database.address, getattr(error, "orig", error)) from None


def migrate(database: Database) -> None:
    if current_revision(database) == known_revisions()[-1]:
        return
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(files("tierline_migrations")).replace("%", "%%"))
    try:
        with one_start_at_a_time(database) as connection:
            # Whoever held the lock may have been a newer release.
            if current_revision(database) == known_revisions()[-1]:
                return
            connection.execute(text("CREATE SCHEMA IF NOT EXISTS tierline"))
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except (ProgrammingError, psycopg.ProgrammingError) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise ConfigError(
            f"cannot migrate {database.address} ({cause}); "
            "use an empty database, and a role that may create schemas in it"
        ) from None
