"""Turns a request, from HTTP or the broker, into a task row."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid4

from pydantic import Field

from tierline.base.errors import Conflict, InvalidRequest, Overloaded
from tierline.base.payloads import fingerprint, to_json_value
from tierline.base.validation import Name, Strict, Usd
from tierline.db.database import Database, payload, record
from tierline.db.queries import Row
from tierline.project.project import Project
from tierline.tasks.backlog import Backlog
from tierline.traces.tracer import new_root

DEFAULT_TENANT = "default"


class Submission(Strict):
    workflow: Name
    input: Any
    key: Name | None = None
    tenant: Name | None = None
    feature: Name | None = None
    data_class: Name | None = None
    budget_usd: Usd | None = None
    priority: int = Field(default=0, ge=-100, le=100)
    redo_of: Name | None = Field(default=None, description="The id or key of the task redone.")
    traceparent: str | None = Field(default=None, description="In place of the header.")
    tracestate: str | None = None


@dataclass(frozen=True)
class Receipt:
    id: UUID
    state: str
    is_new: bool


def submit(
    database: Database, project: Project, submission: Submission, backlog: Backlog | None = None
) -> Receipt:
    """Raises InvalidRequest, Conflict or, for a new task when `backlog` is full, Overloaded."""
    task, stored_input = prepare(database, project, submission)
    if backlog and backlog.is_full():
        row = _accepted_before(database, task, backlog)
    else:
        row = database.call_in_group("submit_task", task=record(task), input=payload(stored_input))
    if row["request_fingerprint"] != task["request_fingerprint"]:
        raise Conflict(
            f"key '{submission.key}' already belongs to task {row['id']}, which was submitted "
            "with another request; use a new key"
        )
    receipt = Receipt(task_id := UUID(row["id"]), row["state"], is_new=task_id == task["id"])
    if backlog and receipt.is_new:
        backlog.note_accepted()
    return receipt


def _accepted_before(database: Database, task: dict[str, Any], backlog: Backlog) -> Row:
    query = """
        SELECT id::text, state, request_fingerprint FROM tierline.tasks
        WHERE tenant = :tenant AND key = :key
    """
    if task["key"] and (rows := database.rows(query, tenant=task["tenant"], key=task["key"])):
        return rows[0]
    raise Overloaded(
        f"the queue is full, with {backlog.most_tasks:,} tasks; "
        "wait, add runners, or raise `limits.queued_tasks`",
        backlog.recount_in_s,
    )


def prepare(
    database: Database, project: Project, submission: Submission
) -> tuple[dict[str, Any], Any]:
    """The task's columns and its input, as `submit_task` takes them. Raises InvalidRequest."""
    workflow = project.catalog.newest(submission.workflow)
    try:
        task_input = to_json_value(submission.input)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the input is not valid JSON ({error}); mend that value") from None
    stored_input = workflow.accept_input(task_input)
    if submission.data_class and submission.data_class not in project.config.residency:
        raise InvalidRequest(project.unknown_data_class(submission.data_class))

    tenant = submission.tenant or DEFAULT_TENANT
    feature = submission.feature or workflow.name
    asked_usd = submission.budget_usd
    redo_of = submission.redo_of and find_redone(database, submission.redo_of, tenant)
    request_fingerprint = fingerprint(
        [
            workflow.name,
            task_input,
            feature,
            submission.data_class,
            None if asked_usd is None else asked_usd.normalize(),
            submission.priority,
            *([redo_of] if redo_of else []),
        ]
    )
    # A submitter can lower the workflow's budget, never raise it.
    budgets_usd = [usd for usd in (asked_usd, workflow.budget_usd) if usd is not None]
    task = {
        "id": uuid4(),
        "key": submission.key,
        "tenant": tenant,
        "feature": feature,
        "workflow": workflow.name,
        "workflow_version": workflow.version,
        "data_class": submission.data_class,
        "priority": submission.priority,
        "request_fingerprint": request_fingerprint,
        "budget_usd": min(budgets_usd, default=None),
        **workflow.latency_budget.columns(),
        "resolved_after": workflow.resolved_after_s and f"{workflow.resolved_after_s:f} seconds",
        "redo_of": redo_of,
        **new_root(submission.traceparent, submission.tracestate),
    }
    return task, stored_input


def find_redone(database: Database, id_or_key: str, tenant: str, redo: UUID | None = None) -> str:
    """The id of the task that a redo names. `redo` is the redo itself, if it exists already."""
    try:
        task_id = UUID(id_or_key)
    except ValueError:
        task_id = None
    rows = database.rows(
        """
        SELECT id, (submitted_at, id) >= (
            SELECT submitted_at, id FROM tierline.tasks WHERE id = :redo) AS is_not_earlier
        FROM tierline.tasks WHERE tenant = :tenant AND (id = :id OR key = :key)
          AND purpose = 'serve'
        """,
        redo=redo,
        tenant=tenant,
        id=task_id,
        key=id_or_key,
    )
    if not rows:
        raise InvalidRequest(
            f"redo_of: tenant '{tenant}' has no task with id or key '{id_or_key}'; "
            "`tierline list` shows them"
        )
    if rows[0]["is_not_earlier"]:
        raise InvalidRequest(f"redo_of: '{id_or_key}' is not the earlier task; name the first try")
    return str(rows[0]["id"])
