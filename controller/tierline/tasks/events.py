"""Reads tasks' events, for their feeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from tierline.base.json_output import FINAL_STATES
from tierline.db.database import Database

_EVENTS_AT_ONCE = 500


@dataclass(frozen=True)
class StoredEvent:
    id: int
    type: str
    at: datetime
    details: dict[str, Any]
    answer_text: str | None
    """Of the attempt that it ends, unless that was rejected or its content is gone."""


@dataclass
class EventPage:
    events: list[StoredEvent] = field(default_factory=list)
    has_task_ended: bool = False

    @property
    def has_more(self) -> bool:
        return len(self.events) == _EVENTS_AT_ONCE


def read_events(database: Database, wanted: Sequence[tuple[UUID, int]]) -> list[EventPage]:
    """Each task's events after an id. One statement, so that they agree with its state."""
    pages = {place: EventPage() for place in wanted}
    for row in database.rows(
        """
        SELECT w.task_id, w.after_id, e.id, e.type, e.at, e.details,
               (SELECT state FROM tierline.tasks WHERE id = w.task_id) AS state,
               CASE WHEN e.type IN ('attempt_finished', 'attempt_judged') THEN (
                   SELECT answer FROM tierline.attempts
                   WHERE id = (e.details ->> 'attempt_id')::uuid AND tier IS NOT NULL
                     AND state IN ('accepted', 'judging')) END AS answer
        FROM unnest(CAST(:task_ids AS uuid[]), CAST(:after_ids AS bigint[])) w (task_id, after_id)
        LEFT JOIN LATERAL (
            SELECT id, type, at, details FROM tierline.events
            WHERE task_id = w.task_id AND id > w.after_id ORDER BY id LIMIT :most) e ON true
        ORDER BY e.id
        """,
        task_ids=[task_id for task_id, _ in pages],
        after_ids=[after_id for _, after_id in pages],
        most=_EVENTS_AT_ONCE,
    ):
        page = pages[row["task_id"], row["after_id"]]
        page.has_task_ended = row["state"] in (*FINAL_STATES, None)
        if row["id"] is not None:
            # Taken out here, since SQL cannot take a NUL out of JSON.
            text = None if row["answer"] is None else row["answer"].get("text", "")
            page.events.append(StoredEvent(row["id"], row["type"], row["at"], row["details"], text))
    return [pages[place] for place in wanted]
