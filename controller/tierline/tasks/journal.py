"""The journal in Postgres: a task's replays, its waits and its end."""

import threading
from collections.abc import Mapping
from datetime import timedelta
from traceback import format_exception
from uuid import UUID, uuid4

from tierline.base.errors import TierlineError, one_line
from tierline.base.secrets import hide
from tierline.base.text import storable
from tierline.db.database import payload, record
from tierline.steps.attempts import PastAnswer
from tierline.steps.journal import PersonsWork, Recorded, Signal
from tierline.steps.step import LeaseLost, Step, StepEnd, WorkflowFault, steps_at_fault
from tierline.tasks.attempts import PostgresAttempts, step_columns
from tierline.workflows.execute import Completion
from tierline_policies.routing.reasons import Reason


class PostgresJournal(PostgresAttempts):
    _recheck_s: float | None = None
    _awaited_caps_version: int | None = None

    def recorded(self) -> Mapping[tuple[str, int], Recorded]:
        if self._lease.fence == 1:
            return {}
        query = """
            SELECT s.id, scope, position, path, kind, fingerprint, result, error, s.finished_at,
                   CASE WHEN s.finished_at IS NULL THEN (
                       SELECT json_agg(
                           json_build_array(a.id, rejection, tier, role, answer, problem)
                           ORDER BY a.started_at)
                       FROM tierline.attempts a WHERE a.task_id = s.task_id AND step_id = s.id
                         AND state IN ('rejected', 'judging'))
                   END AS answers
            FROM tierline.steps s WHERE task_id = :task_id AND NOT superseded
            ORDER BY started_at
        """
        rows = self._patiently(lambda: self._database.rows(query, task_id=self._lease.task.id))
        return {
            (row["scope"], row["position"]): Recorded(
                row["id"],
                row["path"],
                row["kind"],
                row["fingerprint"],
                StepEnd(row["result"], row["error"]) if row["finished_at"] else None,
                [
                    PastAnswer(UUID(id), rejection and Reason(rejection), *rest)
                    for id, rejection, *rest in row["answers"] or []
                ],
            )
            for row in rows
        }

    def await_money(self, recheck_s: float) -> None:
        self._recheck_s = min(self._recheck_s or recheck_s, recheck_s)
        # The oldest that any branch saw, so that no change is missed.
        if self._awaited_caps_version is None:
            self._awaited_caps_version = self._caps_version

    def mark_critical(self, attempt_ids: list[UUID]) -> None:
        self._write("mark_critical", attempt_ids=attempt_ids)

    def poll(self, step: Step, timeout_s: float | None) -> Signal | StepEnd | None:
        news = self._write(
            "poll_wait",
            step=step_columns(step),
            request=payload(step.request),
            timeout=None if timeout_s is None else timedelta(seconds=timeout_s),
        )
        if news["status"] == "fenced":
            raise LeaseLost
        if news["status"] == "signal":
            return Signal(news["id"], news["value"])
        return StepEnd() if news["status"] == "timed_out" else None

    def take_signal(self, step: Step, signal: Signal, work: PersonsWork | None) -> bool:
        status = self._write(
            "take_signal",
            step_id=step.id,
            signal_id=signal.id,
            result=payload({"value": signal.value}),
            work=record(vars(work) if work else None),
        )
        if status == "fenced":
            raise LeaseLost
        return bool(status == "taken")

    def reject_signal(self, step: Step, signal: Signal, problem: str) -> None:
        self._write_as_owner("reject_signal", signal_id=signal.id, problem=storable(problem))

    def give_up(self, fault: WorkflowFault) -> None:
        self.fail(fault)
        # The thread will never return, so let it look hung, and the runner be restarted.
        self._lease.watch_attempt(uuid4(), 0)
        threading.Event().wait()

    def park(self) -> None:
        self._write(
            "park_task",
            awaited_caps_version=self._awaited_caps_version,
            recheck=timedelta(seconds=self._recheck_s or 0),
        )

    def complete(self, completion: Completion) -> None:
        self._write(
            "finish_task",
            output=payload(completion.json_output),
            resolved=completion.resolved,
            value_usd=completion.value_usd,
            answer_step_id=completion.answer_step_id,
        )

    def fail(self, error: BaseException) -> None:
        is_explained = isinstance(error, TierlineError | WorkflowFault) and not error.__cause__
        self._write(
            "finish_task",
            error=storable(one_line(error)),
            traceback=None if is_explained else storable(hide("".join(format_exception(error)))),
            steps_at_fault=steps_at_fault(error) or None,
        )
