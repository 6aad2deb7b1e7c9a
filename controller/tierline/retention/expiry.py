"""Expires content on its schedule. Any number of processes may do it at once."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from uuid import UUID

from tierline.config.retention import Retention
from tierline.db.database import Database

PARTS = ("content", "output", "spans")
_TASKS_AT_ONCE = 100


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


def content_gone(database: Database, task_id: UUID) -> dict[str, Any] | None:
    """Its `why` and `at`."""
    gone: dict[str, Any] | None = database.value(
        "SELECT tierline.gone(content_gone_at, erased_at) FROM tierline.tasks WHERE id = :id",
        id=task_id,
    )
    return gone
