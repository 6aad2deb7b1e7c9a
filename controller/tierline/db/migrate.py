"""Brings the database's schema up to this release, or says why it cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import psycopg
from psycopg.errors import DependentObjectsStillExist
from sqlalchemy import Connection, text
from sqlalchemy.exc import OperationalError, ProgrammingError

from tierline.base.errors import ConfigError
from tierline.config import environment
from tierline.db.connections import unreachable
from tierline.db.database import Database
from tierline.db.revisions import current_revision, is_current, own_version, require_current_schema
from tierline_migrations import sql_files

# Any fixed number; it keeps two processes that start together from doing the same work.
_START_LOCK = 0x7469_6572
# Functions, triggers and views, and whether this transaction wrote them; if so, in that order.
# A `name` has no parameter types, which one version of Postgres spells unlike another.
_OBJECTS = """
    SELECT type || ' ' || nspname || '.' || o.name, type || ' ' || identity,
           o.xmin = pg_current_xact_id()::xid
    FROM (
        SELECT tableoid, oid, xmin, cmin, pronamespace, proname::text AS name FROM pg_proc
        UNION ALL SELECT t.tableoid, t.oid, t.xmin, t.cmin, relnamespace, relname || '.' || tgname
        FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal
        UNION ALL SELECT c.tableoid, c.oid, r.xmin, r.cmin, relnamespace, relname
        FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class
    ) o JOIN pg_namespace n ON n.oid = pronamespace, pg_identify_object(o.tableoid, o.oid, 0)
    WHERE nspname IN ('tierline', 'finance') ORDER BY o.cmin::text::bigint
"""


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
    """In one transaction: the revisions, the files of `schema/`, and the revisions' corrections."""
    if is_current(database):
        return
    try:
        with one_start_at_a_time(database) as connection:
            # Whoever held the lock may have done it, or been a newer release.
            if is_current(database):
                return
            revision = current_revision(database)
            _apply_revisions(connection)
            # The driver takes many statements at once, and leaves `%` and `:` alone.
            cursor = cast(psycopg.Cursor[Any], connection.connection.cursor())
            _apply_schema_files(cursor, is_new=revision is None)
            for name in sql_files.names_in("corrections"):
                if name[:4] > (revision or ""):
                    cursor.execute(sql_files.read(f"corrections/{name}"))
    except DependentObjectsStillExist as error:
        cause = "; ".join((error.diag.message_detail or "").splitlines())
        raise ConfigError(
            f"cannot migrate {database.address} ({cause}, which this release drops); "
            "nothing was changed. Drop what depends on it, or build that on `finance` alone"
        ) from None
    except (ProgrammingError, psycopg.ProgrammingError) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise ConfigError(
            f"cannot migrate {database.address} ({cause}); "
            "use an empty database, and a role that may create schemas in it"
        ) from None


def _apply_revisions(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(files("tierline_migrations")).replace("%", "%%"))
    config.attributes["connection"] = connection
    connection.execute(text("CREATE SCHEMA IF NOT EXISTS tierline"))
    command.upgrade(config, "head")


def _apply_schema_files(cursor: psycopg.Cursor[Any], *, is_new: bool) -> None:
    """Replaces each definition in place, which keeps its grants and what users have built on it."""
    script = sql_files.schema_script()
    # In a new database a name that is taken is somebody else's, or is defined twice.
    cursor.execute(script.replace("\nCREATE OR REPLACE ", "\nCREATE ") if is_new else script)
    [[before]] = cursor.execute("SELECT objects FROM tierline.schema_version")
    found = cursor.execute(_OBJECTS).fetchall()
    objects = [name for name, _, is_defined in found if is_defined]
    # What was ours and is no longer, or has other parameters now. Users' own stay.
    for ours in reversed(before):
        for name, identity, is_defined in found:
            if name == ours and not is_defined:
                cursor.execute(f"DROP {identity}")
    cursor.execute(
        "UPDATE tierline.schema_version SET number = %s, digest = %s, objects = %s",
        (*own_version(), objects),
    )
