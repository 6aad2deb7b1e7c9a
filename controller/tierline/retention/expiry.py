"""Expires content on its schedule. Any number of processes may do it at once."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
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
    kept_for = retention_in_force(database)
    batches = {
        part: partial(database.call, "expire_tasks", part=part)
        for part in PARTS
        if kept_for[part] is not None
    }
    if batches:
        batches["strays"] = partial(database.call, "expire_strays")
    expired: Counter[str] = Counter()
    while True:
        # In turns, so that a backlog of one part holds up no other.
        taken = {name: batch(most=_TASKS_AT_ONCE) for name, batch in batches.items()}
        expired.update(taken)
        if all(count < _TASKS_AT_ONCE for count in taken.values()) or pause():
            return expired


def content_gone(database: Database, task_id: UUID) -> dict[str, Any] | None:
    """Its `why` and `at`."""
    gone: dict[str, Any] | None = database.value(
        "SELECT tierline.gone(content_gone_at, erased_at) FROM tierline.tasks WHERE id = :id",
        id=task_id,
    )
    return gone
