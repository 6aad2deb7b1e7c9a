"""A task's charges, its outcomes, and which of its steps take a label."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from tierline.db.queries import Queries

# Of `tierline.steps s`. A label finds its step by name or path, and must find only one.
TAKES_LABEL = """
    s.kind = 'model' AND NOT s.superseded AND s.facts ->> 'turn' IS NULL AND NOT EXISTS (
        SELECT FROM tierline.steps twin WHERE twin.task_id = s.task_id AND twin.id <> s.id
        AND s.path IN (twin.path, twin.name) AND twin.kind = 'model' AND NOT twin.superseded)
"""
Rows = Sequence[Mapping[Any, Any]]


def read_charges(database: Queries, task_id: UUID) -> Rows:
    return database.rows(
        """
        SELECT posted_at, step, tier, model, kind, purpose, basis, doubt, input_tokens,
               output_tokens, cost_usd, charge_id, corrects_charge_id
        FROM finance.charges WHERE task_id = :id ORDER BY charge_id
        """,
        id=task_id,
    )


def read_outcomes(database: Queries, task_id: UUID) -> Rows:
    """Newest first."""
    return database.rows(
        """
        SELECT at, event, human_minutes, value_usd, step, label,
               CASE WHEN label IS NOT NULL THEN source END AS source
        FROM tierline.outcome_records WHERE task_id = :id ORDER BY at DESC, record_id
        """,
        id=task_id,
    )


def find_step_to_label(
    database: Queries, task_id: UUID, path: str | None
) -> Mapping[Any, Any] | None:
    """The step at that path, or else the task's first, if it takes a label."""
    rows = database.rows(
        f"""
        SELECT path, request, result FROM tierline.steps s
        WHERE task_id = :id AND path = coalesce(:path, path) AND {TAKES_LABEL}
        ORDER BY started_at LIMIT 1
        """,
        id=task_id,
        path=path,
    )
    return rows[0] if rows else None
