"""Frees the space of content that has expired or was erased."""

from contextlib import closing

from psycopg import OperationalError
from psycopg.errors import LockNotAvailable

from tierline.base.errors import Conflict
from tierline.db.connections import cause_of
from tierline.db.database import Database

TABLES = (
    "tasks",
    "steps",
    "attempts",
    "events",
    "signals",
    "outcome_records",
    "spans",
    "span_outbox",
    "deliveries",
    "refused_messages",
    "examples",
    "learned_versions",
)
# Every query on a table queues behind a compaction that is waiting for it.
_LOCK_PATIENCE = "5s"


def size_bytes(database: Database) -> int:
    """Of the tables that hold content, with their indexes and TOAST tables."""
    query = "SELECT sum(pg_total_relation_size(name)) FROM unnest(CAST(:names AS regclass[])) name"
    return int(database.value(query, names=[f"tierline.{table}" for table in TABLES]))


def vacuum(database: Database) -> None:
    """Makes dead rows' space reusable now, as autovacuum would in time. It blocks nobody."""
    database.rows(f"VACUUM {', '.join(f'tierline.{table}' for table in TABLES)}")


def compact(database: Database) -> None:
    """Gives space back to the disk. Each table is locked, for reads too, while it is copied."""
    # On a connection of its own, so that no other query gets the timeout.
    with closing(Database(database.url)) as own, own.session() as session:
        session.rows(f"SET lock_timeout = '{_LOCK_PATIENCE}'")
        for table in TABLES:
            try:
                session.rows(f"VACUUM FULL tierline.{table}")
            except OperationalError as error:
                cause = cause_of(error)
                if isinstance(error, LockNotAvailable):
                    cause = f"it stayed in use for {_LOCK_PATIENCE}"
                raise Conflict(
                    f"cannot compact tierline.{table} ({cause}); "
                    "try again when no long query runs, with disk room for a copy of it"
                ) from None
