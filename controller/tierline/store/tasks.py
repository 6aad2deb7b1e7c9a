"""Reads tasks, and cancels and retries them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

from pydantic import Field
from sqlalchemy import RowMapping

from tierline.access import Caller
from tierline.errors import Conflict, NotFound
from tierline.store.change_log import acting_as
from tierline.store.database import Database
from tierline.store.snapshot import Reader
from tierline.validation import Name, Strict, Usd
from tierline.wire import FINAL_STATES
from tierline.workflows.catalog import Catalog

State = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]

_SUMMARY = """
    t.id, t.key, t.tenant, t.feature, t.workflow, t.workflow_version, t.policy_version, t.state,
    t.outcome, t.reworked, t.error, f.cost_usd, t.submitted_at, t.finished_at, t.purpose
"""
_TASKS = "tierline.tasks t JOIN finance.tasks f ON f.task_id = t.id"
_EVENTS_AT_ONCE = 500


class TaskFilter(Strict):
    state: State | None = None
    outcome: Literal["pending", "resolved", "unresolved"] | None = None
    workflow: Name | None = None
    tenant: Name | None = None
    feature: Name | None = None
    key: Name | None = None
    purpose: Literal["serve", "eval"] = "serve"
    before: UUID | None = Field(default=None, description="The last id of the page before.")
    limit: int = Field(default=50, ge=1, le=1000)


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


def parse_task_id(written: str) -> UUID:
    try:
        return UUID(written)
    except ValueError:
        raise no_such_task(written) from None


def list_tasks(database: Database, wanted: TaskFilter) -> list[RowMapping]:
    """Newest first."""
    given = wanted.model_dump(exclude_none=True)
    conditions = [f"t.{name} = :{name}" for name in given if name not in ("before", "limit")]
    if wanted.before:
        conditions.append(
            "(t.submitted_at, t.id) < "
            "(SELECT submitted_at, id FROM tierline.tasks WHERE id = :before)"
        )
    return database.rows(
        f"SELECT {_SUMMARY} FROM {_TASKS} WHERE {' AND '.join(conditions) or 'true'} "
        "ORDER BY t.submitted_at DESC, t.id DESC LIMIT :limit",
        **given,
    )


def summarise_tasks(database: Reader, task_ids: Sequence[UUID]) -> list[dict[str, Any]]:
    """As `list_tasks` gives them, in the order of the ids."""
    query = f"SELECT {_SUMMARY} FROM {_TASKS} WHERE t.id = ANY (CAST(:ids AS uuid[]))"
    found = {row["id"]: dict(row) for row in database.rows(query, ids=list(task_ids))}
    return [found[task_id] for task_id in task_ids if task_id in found]


def read_task(database: Database, task_id: UUID, *, with_steps: bool = True) -> dict[str, Any]:
    rows = database.rows(
        f"""
        SELECT {_SUMMARY}, t.data_class, t.priority, t.budget_usd, t.value_usd, t.input, t.output,
               t.traceback, t.trace_id, t.redo_of, t.resolves_at,
               tierline.gone(t.content_gone_at, t.erased_at) AS content_gone,
               tierline.gone(t.output_gone_at, t.erased_at) AS output_gone,
               (SELECT to_jsonb(l) - 'task_id' FROM tierline.task_times l WHERE task_id = t.id)
                   AS latency,
               coalesce(CASE WHEN tierline.has_latency_budget(t)
                             THEN tierline.breaches_of(t.id) END, '[]') AS breaches,
               (SELECT coalesce(json_agg(json_build_object(
                    'started_at', started_at,
                    'duration_ms', tierline.elapsed_ms(started_at, ended_at))
                    ORDER BY started_at), '[]')
                FROM tierline.spans WHERE task_id = t.id AND is_own AND name = 'queue'
                  AND parent_span_id = t.span_id) AS queued,
               CASE WHEN t.state = 'queued' AND NOT EXISTS (
                   SELECT FROM tierline.runners WHERE expires_at > now()
                   AND tierline.runnable_version(t, workflow_versions) IS NOT NULL)
               THEN format('a runner that has version %s of %s', t.workflow_version, t.workflow)
               WHEN t.state = 'waiting' THEN concat_ws(', ', (
                   SELECT string_agg(path, ', ' ORDER BY started_at) FROM tierline.open_waits
                   WHERE task_id = t.id),
                   CASE WHEN t.awaited_caps_version IS NOT NULL THEN 'room under a cap' END,
                   CASE WHEN tierline.has_call_in_flight(t.id) THEN 'a call in flight' END,
                   CASE WHEN t.purpose = 'eval' AND t.fence = 0 THEN 'its turn in the eval' END)
               END AS waiting_for,
               (SELECT coalesce(json_agg(json_build_object(
                    'name', name, 'value', value, 'received_at', received_at,
                    'taken', taken_by IS NOT NULL, 'rejection', rejection) ORDER BY id), '[]')
                FROM tierline.signals WHERE task_id = t.id) AS signals
        FROM {_TASKS} WHERE t.id = :id
        """,
        id=task_id,
    )
    if not rows:
        raise no_such_task(task_id)
    return dict(rows[0]) | ({"steps": _read_steps(database, task_id)} if with_steps else {})


def _read_steps(database: Database, task_id: UUID) -> list[dict[str, Any]]:
    steps = database.rows(
        """
        SELECT id, name, path, kind, (facts ->> 'turn')::integer AS turn,
               decision ->> 'reason' AS reason, decision -> 'passed_over' AS passed_over,
               result, coalesce(error ->> 'message', error ->> 'type') AS error, escalated,
               reworked, superseded, started_at, finished_at, wake_at,
               nullif(facts -> 'redacted_from', '[]') AS redacted_from,
               facts ->> 'data_class' AS data_class,
               (SELECT trim_scale(CASE WHEN count(*) = 0 THEN 0 ELSE sum(cost_usd) END)
                FROM tierline.charges c WHERE c.task_id = s.task_id AND step_id = s.id) AS cost_usd,
               tierline.elapsed_ms(started_at, coalesce(finished_at, now())) AS duration_ms
        FROM tierline.steps s WHERE task_id = :id AND kind <> 'withdrawn'
        ORDER BY started_at, position
        """,
        id=task_id,
    )
    attempts_of = defaultdict(list)
    for row in database.rows(
        """
        SELECT step_id, tier, model, region, role, a.purpose, state, reason, problem, answer,
               score AS confidence, is_overflow AS overflow,
               a.input_tokens, a.cached_input_tokens, a.output_tokens, queue_ms, network_ms,
               inference_ms, tool_ms, c.cost_usd, c.basis, started_at, on_critical_path,
               network_estimated, first_token_ms, bytes_sent, from_region, hop_number,
               between_tokens_ms, prefill_tokens_per_s, decode_tokens_per_s, cache_hit_rate,
               tierline.elapsed_ms(started_at, coalesce(finished_at, now())) AS duration_ms
        FROM tierline.attempts a CROSS JOIN LATERAL (
            SELECT trim_scale(coalesce(sum(cost_usd), 0)) AS cost_usd,
                   (array_agg(basis ORDER BY id DESC))[1] AS basis
            FROM tierline.charges WHERE task_id = a.task_id AND attempt_id = a.id) c
        LEFT JOIN (
            SELECT attempt_id, hop_number, between_tokens_ms, prefill_tokens_per_s,
                   decode_tokens_per_s, cache_hit_rate
            FROM tierline.call_times WHERE task_id = :id) times ON attempt_id = a.id
        WHERE task_id = :id ORDER BY started_at
        """,
        id=task_id,
    ):
        attempt = dict(row)
        attempts_of[attempt.pop("step_id")].append(attempt)
    return [_with_attempts(dict(step), attempts_of[step["id"]]) for step in steps]


def _with_attempts(step: dict[str, Any], attempts: list[dict[str, Any]]) -> dict[str, Any]:
    del step["id"]
    answering = [a["tier"] for a in attempts if a["role"] != "judge" and a["purpose"] != "audit"]
    return step | {
        "tier": answering[-1] if answering else None,
        "input_tokens": sum(attempt["input_tokens"] or 0 for attempt in attempts),
        "output_tokens": sum(attempt["output_tokens"] or 0 for attempt in attempts),
        "attempts": attempts,
    }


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


def _refuse_if_outside(database: Database, task_id: UUID, verb: str) -> None:
    version = database.value("SELECT policy_version FROM tierline.tasks WHERE id = :id", id=task_id)
    if version == "outside":
        raise Conflict(
            f"task {task_id} ran outside Tierline, which has only its trace; {verb} it where it ran"
        )


def cancel_task(database: Database, task_id: UUID) -> None:
    _refuse_if_outside(database, task_id, "cancel")
    was = database.call("cancel_task", task_id=task_id)
    if was is None:
        raise no_such_task(task_id)
    if was in ("completed", "failed"):
        raise Conflict(f"task {task_id} has already {was}, so there is nothing to cancel")


class RetryOptions(Strict):
    fresh: bool = False
    budget_usd: Usd | None = None


def retry_task(
    database: Database,
    catalog: Catalog,
    task_id: UUID,
    *,
    fresh: bool,
    budget_usd: Decimal | None,
    by: Caller | None = None,
) -> None:
    """`by` is whom the log of changes names for a new budget."""
    _refuse_if_outside(database, task_id, "retry")
    fresh_version = None
    if fresh:
        task = read_task(database, task_id, with_steps=False)
        workflow = catalog.newest(task["workflow"])
        if not task["content_gone"]:
            workflow.parse_input(task["input"])
        fresh_version = workflow.version
    with (
        acting_as(database, by) if by and budget_usd is not None else nullcontext(database) as named
    ):
        was = named.call(
            "retry_task", task_id=task_id, fresh_version=fresh_version, budget_usd=budget_usd
        )
    if was is None:
        raise no_such_task(task_id)
    if was == "gone":
        raise Conflict(
            f"the content of task {task_id} has expired or was erased, so it cannot run again; "
            "submit a new task, with a new key"
        )
    if was not in ("failed", "cancelled"):
        fix = "submit a new task" if was == "completed" else "cancel it first"
        raise Conflict(
            f"task {task_id} is {was}, and only a failed or cancelled one retries; {fix}"
        )


def no_such_task(task_id: object) -> NotFound:
    return NotFound(f"there is no task {str(task_id)!r:.80}; `tierline list` shows their ids")
