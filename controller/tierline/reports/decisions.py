"""The evidence of a task's routing: what each model step knew, decided and tried."""

from uuid import UUID

from tierline.base.errors import NotFound
from tierline.db.database import Database
from tierline.db.queries import Row


def decided_steps(database: Database, task: str) -> tuple[str, list[Row]]:
    """The task's policy version, and its steps in order."""
    missing = NotFound(f"no task has the id '{task}'; `tierline list` gives them")
    try:
        task_id = UUID(task)
    except ValueError:
        raise missing from None
    version = database.value("SELECT policy_version FROM tierline.tasks WHERE id = :id", id=task_id)
    if version is None:
        raise missing
    return version, database.rows(
        """
        SELECT path, facts, decision, (
            SELECT coalesce(json_agg(json_build_object(
                'tier', tier, 'reason', reason, 'state', state, 'problem', problem)
                ORDER BY started_at), '[]')
            FROM tierline.attempts WHERE task_id = s.task_id AND step_id = s.id) AS attempts
        FROM tierline.steps s
        WHERE task_id = :id AND decision IS NOT NULL AND NOT superseded ORDER BY started_at
        """,
        id=task_id,
    )
