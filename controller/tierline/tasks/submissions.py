"""Turns a request, from HTTP or the broker, into a task row."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid4

from pydantic import Field, ValidationError

from tierline.base.errors import Conflict, InvalidRequest, Overloaded, Unavailable, one_line
from tierline.base.limits import MAX_BODY_BYTES, shape_problem
from tierline.base.payloads import fingerprint, to_json_value
from tierline.base.text import storable
from tierline.base.validation import Name, Strict, Usd, describe
from tierline.db.database import Database, payload, record
from tierline.db.queries import Row
from tierline.project.project import Project
from tierline.traces.tracer import new_root

DEFAULT_TENANT = "default"
_SOONEST_RECOUNT_S = 1
# So that counting a long queue takes a fiftieth of one connection's time at most.
_REST_PER_COUNT = 50
_LATEST_RECOUNT_S = 30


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


class Backlog:
    """Whether the queue has room, known without a query for each submission.

    It is the last count, plus what this process has accepted since. Others' tasks show late.
    """

    def __init__(self, database: Database, most_tasks: int) -> None:
        self._database = database
        self.most_tasks = most_tasks
        self._accepted = 0
        self._counted_less_accepted = 0
        self._recount_at_s: float | None = None
        self._counting = threading.Lock()
        self._noting = threading.Lock()

    def is_full(self) -> bool:
        """Raises Unavailable."""
        if self._recount_at_s is None or self._looks_full():
            # A refusal must not rest on an old count.
            self._count_if_due()
        elif self.recount_in_s <= 0 and not self._counting.locked():
            threading.Thread(target=self._count_aside, name="backlog", daemon=True).start()
        return self._looks_full()

    def note_accepted(self) -> None:
        with self._noting:
            self._accepted += 1

    @property
    def recount_in_s(self) -> float:
        return 0 if self._recount_at_s is None else self._recount_at_s - time.monotonic()

    def _looks_full(self) -> bool:
        return self._counted_less_accepted + self._accepted >= self.most_tasks

    def _count_aside(self) -> None:
        # The submission itself reports an outage.
        with suppress(Unavailable):
            self._count_if_due()

    def _count_if_due(self) -> None:
        if self.recount_in_s > 0 or not self._counting.acquire(blocking=False):
            return
        try:
            started_s, accepted = time.monotonic(), self._accepted
            counted = self._database.value(
                "SELECT count(*) FROM tierline.tasks WHERE state = 'queued'"
            )
            self._counted_less_accepted = counted - accepted
            rest_s = min((time.monotonic() - started_s) * _REST_PER_COUNT, _LATEST_RECOUNT_S)
            self._recount_at_s = time.monotonic() + max(rest_s, _SOONEST_RECOUNT_S)
        finally:
            self._counting.release()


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
    if task["key"] and (row := database.row(query, tenant=task["tenant"], key=task["key"])):
        return row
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
    redone = database.row(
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
    if not redone:
        raise InvalidRequest(
            f"redo_of: tenant '{tenant}' has no task with id or key '{id_or_key}'; "
            "`tierline list` shows them"
        )
    if redone["is_not_earlier"]:
        raise InvalidRequest(f"redo_of: '{id_or_key}' is not the earlier task; name the first try")
    return str(redone["id"])


def submit_message(database: Database, project: Project, message: Any) -> bool:
    """Submit for a producer that gets no reply. False if the message was refused, and kept.

    A full backlog does not refuse it: nobody would hear, and Postgres keeps it safer than Redis.
    """
    try:
        _require_within_limits(message)
        submission = Submission.model_validate(message)
        if submission.key is None:
            raise InvalidRequest("a broker message may come twice, so it needs a `key`; add one")
        submit(database, project, submission)
        return True
    except ValidationError as error:
        reason = describe(error, Submission)
    except (InvalidRequest, Conflict) as error:
        reason = str(error)
    except Unavailable:
        raise
    except Exception as error:
        reason = one_line(error)
    refuse_message(database, message, reason)
    return False


def _require_within_limits(message: Any) -> None:
    if not (written := _as_json(message)):
        raise InvalidRequest("the message is too deep to keep; flatten it")
    if problem := shape_problem(written):
        raise InvalidRequest(f"the message {problem}")
    # Escapes make `written` longer than the body that HTTP would take.
    if len(written) > MAX_BODY_BYTES:
        plain = json.dumps(message, default=str, ensure_ascii=False, separators=(",", ":"))
        if len(plain.encode(errors="replace")) > MAX_BODY_BYTES:
            raise InvalidRequest(
                f"the message is over {MAX_BODY_BYTES >> 20} MiB; send a reference to its input"
            )


def _as_json(message: Any) -> str:
    try:
        return json.dumps(message, default=str)
    except RecursionError:
        return ""


def refuse_message(database: Database, message: Any, reason: str) -> None:
    key = message.get("key") if isinstance(message, dict) else None
    database.rows(
        "INSERT INTO tierline.refused_messages (key, reason, message) "
        "VALUES (:key, :reason, :message)",
        key=storable(str(key)) if isinstance(key, str | int | float) else None,
        reason=storable(reason),
        message=_as_json(message),
    )


def list_refused_messages(database: Database, limit: int, tenant: str | None = None) -> list[Row]:
    return database.rows(
        "SELECT refused_at, key, reason, message FROM tierline.refused_messages "
        "WHERE CAST(:tenant AS text) IS NULL OR tenant = :tenant ORDER BY id DESC LIMIT :limit",
        tenant=tenant,
        limit=limit,
    )
