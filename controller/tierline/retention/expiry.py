"""Expires content on its schedule, in any number of processes at once, and frees its space."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta

from psycopg import OperationalError
from psycopg.errors import LockNotAvailable

from tierline.base.errors import Conflict
from tierline.config.model import Retention
from tierline.db.connections import cause_of
from tierline.db.database import Database

PARTS = ("content", "output", "spans")
_TASKS_AT_ONCE = 100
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


def adopt_retention(database: Database, retention: Retention) -> None:
    database.rows(
        "UPDATE tierline.settings "
        "SET keep_content = :content, keep_output = :output, keep_spans = :spans",
        **retention.lengths(),
    )


def retention_in_force(database: Database) -> dict[str, timedelta | None]:
    [row] = database.rows("SELECT keep_content, keep_output, keep_spans FROM tierline.settings")
    return {part: row[f"keep_{part}"] for part in PARTS}


def expire(database: Database, pause: Callable[[], bool] = lambda: False) -> Counter[str]:
    """Tasks by part, and `strays`: rows of no task. `pause` follows a round, and may end it."""
    parts = [part for part, length in retention_in_force(database).items() if length is not None]
    expired: Counter[str] = Counter()
    while parts:
        # In turns, so that a backlog of one part holds up no other.
        taken = {p: database.call("expire_tasks", part=p, most=_TASKS_AT_ONCE) for p in parts}
        taken["strays"] = database.call("expire_strays", most=_TASKS_AT_ONCE)
        expired.update(taken)
        if max(taken.values()) < _TASKS_AT_ONCE or pause():
            break
    return expired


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
