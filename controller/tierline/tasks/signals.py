"""Signals for parked tasks, and the questions that wait for a person."""

import json
from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid4

from pydantic import Field

from tierline.auth.rights import Caller
from tierline.base.errors import Conflict, InvalidRequest, NotFound
from tierline.base.payloads import fingerprint, to_json_value
from tierline.base.text import storable
from tierline.base.validation import Minutes, Name, Strict, schema_problem
from tierline.db.database import Database, payload, record
from tierline.db.queries import Row
from tierline.tasks.reading import no_such_task

_MOST_UNTAKEN = 10_000
_MOST_UNTAKEN_BYTES = 64 * 2**20


class Approval(Strict):
    human_minutes: Minutes | None = None
    id: Name | int | None = Field(default=None, description="The same id again is a repeat.")


class Answer(Approval):
    value: Any


class SignalBody(Answer):
    pass


class QuestionFilter(Strict):
    task_id: UUID | None = None
    workflow: Name | None = None
    tenant: Name | None = None
    after: UUID | None = Field(default=None, description="The last id of the page before.")
    limit: int = Field(default=50, ge=1, le=1000)


@dataclass(frozen=True)
class SignalReceipt:
    task_id: UUID
    state: str
    recorded: bool


def send_signal(database: Database, task_id: UUID, name: str, body: SignalBody) -> SignalReceipt:
    if not name or len(name) > 1000 or storable(name) != name:
        raise InvalidRequest("that is not a signal's name; use the name or path of a step")
    waits = database.rows(
        """
        SELECT request FROM tierline.open_waits w
        WHERE task_id = :task_id AND :name IN (name, path) AND kind <> 'sleep' AND NOT EXISTS (
            SELECT FROM tierline.offered_signals WHERE task_id = w.task_id AND step_id = w.id)
        """,
        task_id=task_id,
        name=name,
    )
    once_key = str(uuid4()) if body.id is None else f"id:{body.id}"
    signal = {"name": name, "once_key": once_key}
    return _send(database, task_id, signal, body, [wait["request"] for wait in waits])


def answer_question(database: Database, question_id: str, answer: Approval) -> SignalReceipt:
    """Unlike a signal, an answer is for this question alone, and never for a later one."""
    step = _find_question(database, question_id, "SELECT * FROM tierline.steps s")
    if not isinstance(answer, Answer):
        draft = step["request"]["draft"]
        if draft is None or _misfit(draft, step["request"]):
            raise InvalidRequest(f"'{step['path']}' asks for more than approval; give a value")
        answer = Answer(value=draft, **dict(answer))
    signal = {"name": step["path"], "for_step_id": step["id"]}
    return _send(database, step["task_id"], signal, answer, [step["request"]])


def _send(
    database: Database,
    task_id: UUID,
    signal: dict[str, Any],
    answer: Answer,
    requests: list[dict[str, Any]],
) -> SignalReceipt:
    """`requests` are those of the steps that wait for it now. The runner checks an early one."""
    try:
        value = to_json_value(answer.value)
        # Half of a character is no text that a workflow could read.
        json.dumps(value, ensure_ascii=False).encode()
    except ValueError as error:
        raise InvalidRequest(f"the value is not valid JSON ({error}); mend it") from None
    problems = [_misfit(value, request) for request in requests]
    problem = problems[0] if problems and all(problems) else None
    # A question takes one answer, so the same one again is a repeat unless its id says otherwise.
    ids = [] if answer.id is None else [answer.id]
    once_key = signal.get("once_key") or fingerprint([value, signal.get("for_step_id"), *ids])
    if not requests or (problem and answer.human_minutes):
        _require_room(database, task_id, signal["name"], once_key, len(json.dumps(value)))
    given = {"once_key": once_key, "human_minutes": answer.human_minutes, "rejection": problem}
    sent = database.call(
        "send_signal",
        task_id=task_id,
        signal=record(signal | given),
        value=payload(None if problem else value),
    )
    if sent is None:
        raise no_such_task(task_id)
    charged = " (the minutes are charged all the same)" if answer.human_minutes else ""
    if sent["status"] == "misfit":
        once = " (its minutes are charged, and count once if sent again)" if charged else ""
        raise InvalidRequest(f"the value does not fit '{signal['name']}'{once}: {problem}")
    if sent["status"] == "closed" and sent["state"] == "completed":
        raise Conflict(
            f"task {task_id} has completed, so nothing waits for this{charged}; submit a new task"
        )
    if sent["status"] == "closed":
        raise Conflict(
            f"that question has been answered, has expired, or its task has ended{charged}; "
            f"see `tierline show {task_id}`"
        )
    return SignalReceipt(task_id, sent["state"], recorded=sent["status"] == "recorded")


def _require_room(
    database: Database, task_id: UUID, name: str, once_key: str, size_bytes: int
) -> None:
    """Each read of a task gives all of its signals, so those that nothing asked for are limited."""
    query = """
        SELECT (count(*) >= :most OR sum(octet_length(value::text)) + :size > :most_bytes)
               AND NOT bool_or(name = :name AND once_key = :once_key AND rejection IS NULL)
        FROM tierline.signals
        WHERE task_id = :task_id AND (taken_by IS NULL OR name = :name AND once_key = :once_key)
    """
    if database.value(
        query,
        task_id=task_id,
        name=name,
        once_key=storable(once_key),
        size=size_bytes,
        most=_MOST_UNTAKEN,
        most_bytes=_MOST_UNTAKEN_BYTES,
    ):
        raise Conflict(
            f"task {task_id} has no room for a signal that it does not wait for, since it keeps "
            f"{_MOST_UNTAKEN:,} or {_MOST_UNTAKEN_BYTES >> 20} MiB at most; check the signal's "
            "name, or send it once the task waits for it"
        )


def _misfit(value: Any, request: dict[str, Any]) -> str | None:
    if request["takes_draft"] and value == request["draft"]:
        return None
    return schema_problem(value, request["schema"])


def list_questions(database: Database, wanted: QuestionFilter) -> list[dict[str, Any]]:
    """Oldest first."""
    given = wanted.model_dump(exclude_none=True)
    conditions = [f"{name} = :{name}" for name in given if name not in ("after", "limit")]
    if wanted.after:
        conditions.append(
            "(asked_at, id) > (SELECT started_at, id FROM tierline.steps WHERE id = :after)"
        )
    rows = database.rows(
        f"SELECT * FROM tierline.open_questions WHERE {' AND '.join(conditions) or 'true'} "
        "ORDER BY asked_at, id LIMIT :limit",
        **given,
    )
    questions = [{**row, **row["request"]} for row in rows]
    return [{k: v for k, v in q.items() if k not in ("request", "takes_draft")} for q in questions]


def read_question(database: Database, question_id: str) -> dict[str, Any]:
    """Open or not, with the answer that stands, or why the last one was refused."""
    select = """
        SELECT s.id, s.task_id, t.key, t.tenant, t.workflow, t.input, t.state, s.path AS step,
               s.request, s.superseded, s.started_at AS asked_at, s.wake_at AS expires_at,
               t.content_gone_at IS NOT NULL AS is_content_gone,
               coalesce(s.wake_at <= now(), false) AS has_expired,
               EXISTS (SELECT FROM tierline.open_questions WHERE id = s.id) AS is_open,
               g.value AS answer, g.received_at AS answered_at, g.rejection
        FROM tierline.steps s JOIN tierline.tasks t ON t.id = s.task_id LEFT JOIN LATERAL (
            SELECT * FROM tierline.signals
            WHERE task_id = s.task_id AND s.id = coalesce(taken_by, for_step_id)
            ORDER BY rejection IS NULL DESC, id DESC LIMIT 1) g ON true
    """
    row = _find_question(database, question_id, select)
    request = row["request"]
    can_be_approved = request["draft"] is not None and not _misfit(request["draft"], request)
    return {"question": None, **row, **request, "can_be_approved": can_be_approved}


def require_own_question(database: Database, caller: Caller, question_id: UUID | str) -> None:
    """Another tenant's ids look like ids that do not exist."""
    select = "SELECT t.tenant FROM tierline.steps s JOIN tierline.tasks t ON t.id = s.task_id"
    if caller.tenant and _find_question(database, question_id, select)["tenant"] != caller.tenant:
        raise _no_such_question(question_id)


def _find_question(database: Database, question_id: UUID | str, select: str) -> Row:
    """`select` has the question's step as `s`."""
    try:
        query = f"{select} WHERE s.id = :id AND s.kind = 'human'"
        [row] = database.rows(query, id=UUID(str(question_id)))
    except ValueError:
        raise _no_such_question(question_id) from None
    return row


def _no_such_question(question_id: object) -> NotFound:
    return NotFound(
        f"there is no question {str(question_id)!r:.80}; `tierline questions` shows their ids"
    )
