"""Lists and reads tasks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal
from uuid import UUID

from pydantic import Field

from tierline.base.errors import NotFound
from tierline.base.validation import Name, Strict
from tierline.db.database import Database
from tierline.db.queries import Queries, Row

State = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]

_SUMMARY = """
    t.id, t.key, t.tenant, t.feature, t.workflow, t.workflow_version, t.policy_version, t.state,
    t.outcome, t.reworked, t.error, f.cost_usd, t.submitted_at, t.finished_at, t.purpose,
    f.estimated_charges, f.unpriced_charges
"""
_TASKS = "tierline.tasks t JOIN finance.tasks f ON f.task_id = t.id"
# Of `tierline.steps s`. A label finds its step by name or path, and must find only one.
TAKES_LABEL = """
    s.kind = 'model' AND NOT s.superseded AND s.facts ->> 'turn' IS NULL AND NOT EXISTS (
        SELECT FROM tierline.steps twin WHERE twin.task_id = s.task_id AND twin.id <> s.id
        AND s.path IN (twin.path, twin.name) AND twin.kind = 'model' AND NOT twin.superseded)
"""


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


def parse_task_id(written: str) -> UUID:
    try:
        return UUID(written)
    except ValueError:
        raise no_such_task(written) from None


def list_tasks(database: Database, wanted: TaskFilter) -> list[Row]:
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


def summarise_tasks(database: Queries, task_ids: Sequence[UUID]) -> list[dict[str, Any]]:
    """As `list_tasks` gives them, in the order of the ids."""
    query = f"SELECT {_SUMMARY} FROM {_TASKS} WHERE t.id = ANY (CAST(:ids AS uuid[]))"
    found = {row["id"]: row for row in database.rows(query, ids=list(task_ids))}
    return [found[task_id] for task_id in task_ids if task_id in found]


def read_task(database: Database, task_id: UUID, *, with_steps: bool = True) -> dict[str, Any]:
    task = database.row(
        f"""
        SELECT {_SUMMARY}, t.data_class, t.priority, t.budget_usd, t.value_usd, t.input, t.output,
               t.traceback, t.trace_id, t.redo_of, t.resolves_at,
               trim_scale(t.budget_usd - t.spent_usd) AS budget_remaining_usd,
               (SELECT coalesce(json_agg(d ORDER BY charges DESC, doubt), '[]') FROM (
                    SELECT basis, doubt, count(*) AS charges,
                           trim_scale(sum(cost_usd))::text AS cost_usd
                    FROM tierline.doubts WHERE task_id = t.id GROUP BY 1, 2) d) AS doubts,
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
    if not task:
        raise no_such_task(task_id)
    return task | ({"steps": _read_steps(database, task_id)} if with_steps else {})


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
    for attempt in database.rows(
        """
        SELECT step_id, tier, model, region, role, a.purpose, state, reason, problem, answer,
               score AS confidence, is_overflow AS overflow,
               a.input_tokens, a.cached_input_tokens, a.output_tokens, queue_ms, network_ms,
               inference_ms, tool_ms, c.cost_usd, c.basis, c.doubt, started_at, on_critical_path,
               network_estimated, first_token_ms, bytes_sent, from_region, hop_number,
               between_tokens_ms, prefill_tokens_per_s, decode_tokens_per_s, cache_hit_rate,
               tierline.elapsed_ms(started_at, coalesce(finished_at, now())) AS duration_ms
        FROM tierline.attempts a CROSS JOIN LATERAL (
            SELECT trim_scale(coalesce(sum(cost_usd), 0)) AS cost_usd,
                   (array_agg(basis ORDER BY id DESC))[1] AS basis,
                   (array_agg(doubt ORDER BY id DESC))[1] AS doubt
            FROM tierline.charges WHERE task_id = a.task_id AND attempt_id = a.id) c
        LEFT JOIN (
            SELECT attempt_id, hop_number, between_tokens_ms, prefill_tokens_per_s,
                   decode_tokens_per_s, cache_hit_rate
            FROM tierline.call_times WHERE task_id = :id) times ON attempt_id = a.id
        WHERE task_id = :id ORDER BY started_at
        """,
        id=task_id,
    ):
        attempts_of[attempt.pop("step_id")].append(attempt)
    return [_with_attempts(step, attempts_of[step["id"]]) for step in steps]


def _with_attempts(step: dict[str, Any], attempts: list[dict[str, Any]]) -> dict[str, Any]:
    del step["id"]
    answering = [a["tier"] for a in attempts if a["role"] != "judge" and a["purpose"] != "audit"]
    return step | {
        "tier": answering[-1] if answering else None,
        "input_tokens": sum(attempt["input_tokens"] or 0 for attempt in attempts),
        "output_tokens": sum(attempt["output_tokens"] or 0 for attempt in attempts),
        "attempts": attempts,
    }


def read_charges(database: Queries, task_id: UUID) -> list[Row]:
    return database.rows(
        """
        SELECT posted_at, step, tier, model, kind, purpose, basis, doubt, input_tokens,
               output_tokens, cost_usd, charge_id, corrects_charge_id
        FROM finance.charges WHERE task_id = :id ORDER BY charge_id
        """,
        id=task_id,
    )


def read_outcomes(database: Queries, task_id: UUID) -> list[Row]:
    """Newest first."""
    return database.rows(
        """
        SELECT at, event, human_minutes, value_usd, step, label,
               CASE WHEN label IS NOT NULL THEN source END AS source
        FROM tierline.outcome_records WHERE task_id = :id ORDER BY at DESC, record_id
        """,
        id=task_id,
    )


def find_step_to_label(database: Queries, task_id: UUID, path: str | None) -> Row | None:
    """The step at that path, or else the task's first, if it takes a label."""
    return database.row(
        f"""
        SELECT path, request, result FROM tierline.steps s
        WHERE task_id = :id AND path = coalesce(:path, path) AND {TAKES_LABEL}
        ORDER BY started_at LIMIT 1
        """,
        id=task_id,
        path=path,
    )


def no_such_task(task_id: object) -> NotFound:
    return NotFound(f"there is no task {str(task_id)!r:.80}; `tierline list` shows their ids")
