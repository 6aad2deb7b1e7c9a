"""Runners' claims on tasks: taking, renewing and sweeping up those that lapse."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

from opentelemetry.context import Context

from tierline.db.database import Database, record
from tierline.steps.step import Task
from tierline.traces.context import context_from

# One lapse is usually someone else's crash. From the second, the task runs alone.
SUSPECT_AFTER_CRASHES = 2
_FAIL_AFTER_CRASHES = 2 * SUSPECT_AFTER_CRASHES
_CLAIM_WAS_LOST = "its runner never heard that it had the task"
# Past this the task itself is the likely cause, so its lease is left to lapse.
_MOST_LOST_CLAIMS = 4
_HAS_PURPOSE = {None: "true", "serve": "purpose = 'serve'", "eval": "purpose = 'eval'"}


@dataclass(eq=False)
class Lease:
    task: Task
    eval_case: dict[str, Any] | None
    fence: int
    workflow_version: int
    policy_version: str
    trace: Context
    """Has the task's span as the one in progress."""
    is_suspect: bool
    _attempt_deadlines_s: dict[UUID, float] = field(default_factory=dict)
    _quiet_deadline_s: float = 0

    def expect_news_within(self, seconds: float) -> None:
        """For time outside any attempt: the workflow's own code, or a pause."""
        self._quiet_deadline_s = max(self._quiet_deadline_s, time.monotonic() + seconds)

    def watch_attempt(self, attempt_id: UUID, seconds: float) -> None:
        self._attempt_deadlines_s[attempt_id] = time.monotonic() + seconds

    def forget_attempt(self, attempt_id: UUID) -> None:
        self._attempt_deadlines_s.pop(attempt_id, None)

    def is_overdue(self) -> bool:
        deadlines_s = list(self._attempt_deadlines_s.values())
        deadline_s = min(deadlines_s, default=self._quiet_deadline_s or math.inf)
        return deadline_s < time.monotonic()


class Leases:
    """One runner process's side of the lease protocol."""

    def __init__(
        self,
        database: Database,
        name: str,
        versions: Mapping[str, list[int]],
        lease_s: float,
        threads: int = 1,
        purpose: str | None = None,
    ) -> None:
        """With a `purpose`, it claims only the tasks that have it."""
        self._purpose = purpose
        self._threads = threads
        self._database = database
        self._name = name
        self._versions = record(versions)
        self._lease = timedelta(seconds=lease_s)
        self._trusted_until_s = math.inf
        # Each is a task's id and a fence.
        self._heard_claims: set[tuple[str, int]] = set()
        self._unheard_claims: set[tuple[str, int]] = set()
        self.runner_id = uuid4()

    def claim(self) -> Lease | None:
        # While renewals fail, a new lease would only lapse, and count against its task.
        if time.monotonic() > self._trusted_until_s:
            return None
        row = self._database.call_in_group(
            "claim_task",
            runner_id=self.runner_id,
            versions=self._versions,
            lease=self._lease,
            purpose=self._purpose,
        )
        if row is None:
            return None
        self._heard_claims.add((row["id"], row["fence"]))
        limits = (row["total_budget_ms"], row["network_budget_ms"], row["hop_budget"])
        columns = row | {"id": UUID(row["id"]), "has_latency_budget": limits != (None, None, None)}
        fields = {name: columns[name] for name in Task.__dataclass_fields__}
        return Lease(
            task=Task(**fields),
            eval_case=row["eval_case"],
            fence=row["fence"],
            workflow_version=row["workflow_version"],
            policy_version=row["policy_version"],
            # Always sampled, whatever the submitter chose: the spans are part of the books.
            trace=context_from(f"00-{row['trace_id']}-{row['span_id']}-01", row["trace_state"]),
            is_suspect=row["crashes"] >= SUSPECT_AFTER_CRASHES,
        )

    def renew(self, task_ids: Collection[UUID]) -> None:
        heard_before = self._heard_claims.copy()
        rows = self._database.rows(
            """
            WITH alive AS (
                INSERT INTO tierline.runners
                    (id, name, workflow_versions, threads, purpose, expires_at)
                VALUES (:runner_id, :name, :versions, :threads, :purpose, now() + :lease)
                ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at),
            renewed AS (
                UPDATE tierline.tasks SET lease_expires_at = now() + :lease
                WHERE state = 'running' AND runner_id = :runner_id AND id = ANY (:task_ids))
            SELECT id, fence FROM tierline.tasks WHERE state = 'running' AND runner_id = :runner_id
            """,
            runner_id=self.runner_id,
            name=self._name,
            threads=self._threads,
            purpose=self._purpose,
            versions=self._versions,
            lease=self._lease,
            task_ids=list(task_ids),
        )
        self._trusted_until_s = time.monotonic() + self._lease.total_seconds()
        claims = {(str(row["id"]), row["fence"]) for row in rows}
        self._heard_claims -= heard_before - claims
        unheard = claims - self._heard_claims
        # At first sight, the reply may be on its way.
        lost, self._unheard_claims = unheard & self._unheard_claims, unheard
        for task_id, fence in lost:
            self._hand_back_lost_claim(UUID(task_id), fence)

    def _hand_back_lost_claim(self, task_id: UUID, fence: int) -> None:
        query = """
            SELECT tierline.release_task(:task_id, :fence, :why) WHERE :most > (
                SELECT count(*) FROM tierline.events
                WHERE task_id = :task_id AND type = 'requeued' AND details ->> 'reason' = :why)
        """
        self._database.rows(
            query, task_id=task_id, fence=fence, why=_CLAIM_WAS_LOST, most=_MOST_LOST_CLAIMS
        )

    def note_alone(self, lease: Lease) -> bool:
        """From here on, a lapse is the task's own doing. False if the run no longer owns it."""
        query = """
            SELECT tierline.add_event(:task_id, 'alone')
            WHERE tierline.lock_owned_task(:task_id, :fence)
        """
        return bool(self._database.rows(query, task_id=lease.task.id, fence=lease.fence))

    def release(self, lease: Lease, why: str = "its runner is stopping") -> None:
        self._database.call("release_task", task_id=lease.task.id, fence=lease.fence, why=why)

    def resign(self) -> None:
        self._database.rows("DELETE FROM tierline.runners WHERE id = :id", id=self.runner_id)

    def others_have_room(self) -> bool:
        query = """
            SELECT EXISTS (
                SELECT FROM tierline.runners r
                WHERE id <> :id AND expires_at > now() AND purpose IS DISTINCT FROM 'eval'
                  AND threads > (SELECT count(*) FROM tierline.tasks
                                 WHERE state = 'running' AND runner_id = r.id))
        """
        return bool(self._database.value(query, id=self.runner_id))

    def count_claimable(self, at_most: int, purpose: str | None = None) -> int:
        # In the text, so that a plan for evals may use their index.
        wanted = _HAS_PURPOSE[purpose or self._purpose]
        query = f"""
            SELECT count(*) FROM (
                SELECT FROM tierline.tasks t
                WHERE state = 'queued' AND {wanted}
                  AND tierline.runnable_version(t, :versions) IS NOT NULL
                ORDER BY queue_rank LIMIT :at_most) due
        """
        return int(self._database.value(query, versions=self._versions, at_most=at_most))


def sweep(database: Database) -> None:
    """Requeue tasks whose lease has lapsed, and charge the attempts that nobody will settle."""
    # Tasks first: the time that a crash wasted counts from the task's last event before it.
    database.call("requeue_lapsed_tasks", most_crashes=_FAIL_AFTER_CRASHES)
    orphans = database.rows(
        """
        WITH forgotten AS (DELETE FROM tierline.runners WHERE expires_at < now())
        SELECT id FROM tierline.attempts a
        WHERE state = 'open' AND (deadline_at < now() OR NOT EXISTS (
            SELECT FROM tierline.runners WHERE id = a.runner_id AND expires_at >= now()))
        """
    )
    for orphan in orphans:
        # A transaction each, since several tasks' budget rows have no one lock order.
        database.call("abandon_attempt", attempt_id=orphan["id"])


def count_live_runners(database: Database) -> int:
    query = """
        SELECT count(*) FROM tierline.runners
        WHERE expires_at > now() AND purpose IS DISTINCT FROM 'eval'
    """
    return int(database.value(query))


def stranded_versions(database: Database) -> list[tuple[str, int, int]]:
    """Workflow, version and count of the queued tasks that no live runner can run."""
    rows = database.rows(
        """
        SELECT workflow, workflow_version, count(*) FROM tierline.tasks t
        WHERE state = 'queued' AND NOT EXISTS (
            SELECT FROM tierline.runners
            WHERE expires_at > now()
              AND tierline.runnable_version(t, workflow_versions) IS NOT NULL)
        GROUP BY 1, 2 ORDER BY 1, 2
        """
    )
    return [(row["workflow"], row["workflow_version"], row["count"]) for row in rows]
