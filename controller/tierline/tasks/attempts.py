"""Attempts in Postgres. Each write is one SQL function, so one round trip."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

from psycopg.types.json import Jsonb

from tierline.base.errors import Unavailable
from tierline.base.text import storable
from tierline.config.environment import REGION
from tierline.config.model import Config
from tierline.db.database import Database, outlast_outage, payload, record
from tierline.steps.attempts import (
    Allowance,
    Attempt,
    Charge,
    MoneyHeld,
    Refused,
    Settlement,
)
from tierline.steps.step import LeaseLost, Place, RunnerStopping, Step, StepEnd
from tierline.steps.tier_call import tier_fingerprint
from tierline.tasks.cap_refusals import explain_refusal
from tierline.tasks.leases import Lease
from tierline.traces.attempt_span import AttemptSpan
from tierline.traces.attributes import sorter_for
from tierline.wire.model import Timing
from tierline_policies.routing.facts import Path
from tierline_policies.routing.reasons import Reason

T = TypeVar("T")

# Giving up on a settle turns a known cost into an estimate, so wait out a restart of Postgres.
_OUTAGE_PATIENCE_S = 120
# After these the server may have gone on writing, and billing, with nobody listening.
_UNHEARD_ENDINGS = {
    "connection_lost": "the connection broke, and the call may have been billed in full",
    "timeout": "the call timed out, and may have been billed in full",
}
_TOKEN_COUNTS = (
    *("input_tokens", "cached_input_tokens", "cache_write_tokens"),
    *("output_tokens", "reasoning_tokens"),
)
_NOT_ADMITTED = {"failing": Reason.DOWN, "full": Reason.FULL, "limited": Reason.LIMITED}
_LOST = "the runner was lost before the answer came"
_NO_FEE = "the tool called a model, and has no fee"


class PostgresAttempts:
    def __init__(
        self, database: Database, lease: Lease, config: Config, stopping: threading.Event
    ) -> None:
        self._database = database
        self._lease = lease
        self._config = config
        self._stopping = stopping
        self._sorter = sorter_for(config.traces)
        self._spans: dict[UUID, AttemptSpan] = {}
        self._caps_version: int | None = None
        lease.expect_news_within(config.runner.step_timeout)

    def hold(self, step: Step, attempt: Attempt) -> None:
        if self._stopping.is_set():
            raise RunnerStopping
        span = AttemptSpan(self._lease.trace, step, attempt)
        # A lease's length more, for the check and the settle.
        lifetime_s = attempt.timeout_s + self._config.runner.lease
        intent = vars(attempt) | {
            "if_lost": None,
            "request": None,
            "from_region": os.environ.get(REGION) or self._config.runner.region,
            "admission": attempt.admission and vars(attempt.admission),
            "charge_if_lost": _charge_columns(
                attempt.if_lost and replace(attempt.if_lost, doubt=_LOST)
            ),
            "span_id": span.span_id,
            "span_name": span.name,
            "on_critical_path": step.place.trail is None,
        }
        asked_s = time.monotonic()
        answer = self._write(
            "open_attempt",
            step=step_columns(step),
            request=payload(step.request),
            attempt=record(intent),
            lifetime=timedelta(seconds=lifetime_s),
        )
        # After a freeze or an outage, another runner may have done this step since.
        is_stale = time.monotonic() - asked_s > self._config.runner.lease / 2
        # A try whose reply was lost may have taken the hold, which is given back below.
        if answer["status"] == "fenced" and not (is_stale and self._is_stored(attempt)):
            raise LeaseLost
        if answer["status"] == "busy":
            raise MoneyHeld
        if reason := _NOT_ADMITTED.get(answer["status"]):
            raise Refused(reason, answer["why"])
        if answer["status"] == "exceeded":
            self._caps_version = answer.get("caps_version", self._caps_version)
            task_id = self._lease.task.id
            why = self._patiently(lambda: explain_refusal(self._database, task_id, attempt, answer))
            reason = Reason.CAP if "caps_version" in answer else Reason.TASK_BUDGET
            raise Refused(Reason.OVERFLOW_CAP if answer.get("is_overflow_cap") else reason, why)
        self._spans[attempt.id] = span
        self._lease.watch_attempt(attempt.id, lifetime_s)
        if is_stale and not self._write("lock_owned_task"):
            why = "it was never made, since its runner had lost the task"
            unmade = Settlement("failed", Timing(), problem=why, error_code="not_made")
            self.settle(attempt, unmade, None)

    def _is_stored(self, attempt: Attempt) -> bool:
        query = "SELECT 1 FROM tierline.attempts WHERE id = :id"
        return bool(self._patiently(lambda: self._database.value(query, id=attempt.id)))

    def tracing(self, attempt: Attempt) -> AbstractContextManager[None]:
        return self._spans[attempt.id].as_current()

    def settle(self, attempt: Attempt, settlement: Settlement, end: StepEnd | None) -> None:
        self._lease.expect_news_within(self._config.runner.step_timeout)
        self._lease.forget_attempt(attempt.id)
        span = self._spans.pop(attempt.id)
        if doubt := _UNHEARD_ENDINGS.get(settlement.error_code or ""):
            settlement = replace(settlement, charge=_as_lost(settlement.charge, attempt, doubt))
        charge = _charge_columns(settlement.charge)
        if charge is None and span.has_called_a_model:
            charge = {"kind": "tool", "basis": "unpriced", "doubt": _NO_FEE}
        identity = settlement.tier_identity
        settled = {
            "id": attempt.id,
            "state": settlement.state,
            "problem": settlement.problem,
            "error_code": settlement.error_code,
            "is_tiers_fault": settlement.is_tiers_fault,
            "score": settlement.score,
            "check_passed": settlement.check_passed,
            "rejection": settlement.rejection,
            "tier_fingerprint": identity and tier_fingerprint(identity),
            **vars(settlement.timing),
            **(charge or {}),
        }
        self._write_as_owner(
            "settle_attempt",
            settled=record(settled),
            answer=None if settlement.answer is None else payload(settlement.answer),
            charge=record(charge),
            span=record(span.end(settlement, end, self._sorter)),
            tier_identity=record(identity),
            ends_step=end is not None,
            result=payload(end.result) if end else None,
            error=record(end.error) if end else None,
        )

    def conclude(
        self, attempt_id: UUID, rejection: Reason | None, problem: str, end: StepEnd | None
    ) -> None:
        self._write_as_owner(
            "conclude_attempt",
            attempt_id=attempt_id,
            rejection=rejection and rejection.value,
            problem=storable(problem) if rejection else None,
            result=end and payload(end.result),
        )

    def allowance(self, place: Place) -> Allowance:
        left = self._call("allowance", {"task_id": self._lease.task.id, "trail": place.trail or []})
        usd = left.pop("usd")
        return Allowance(None if usd is None else Decimal(usd), Path(**left))

    def write_step(self, step: Step, end: StepEnd | None) -> None:
        if end and end.error and self._stopping.is_set():
            # The tiers may be failing only because they are stopping too.
            raise RunnerStopping
        self._write_as_owner(
            "write_step",
            step=step_columns(step),
            request=payload(step.request),
            result=end and payload(end.result),
            error=end and record(end.error),
        )

    def pause(self, seconds: float) -> None:
        self._lease.expect_news_within(seconds + self._config.runner.step_timeout)
        if self._stopping.wait(seconds):
            raise RunnerStopping

    def _write_as_owner(self, function: str, **arguments: Any) -> None:
        if not self._write(function, **arguments):
            raise LeaseLost

    def _write(self, function: str, **arguments: Any) -> Any:
        arguments |= {"task_id": self._lease.task.id, "fence": self._lease.fence}
        return self._call(function, arguments)

    def _call(self, function: str, arguments: dict[str, Any]) -> Any:
        return self._patiently(lambda: self._database.call_in_group(function, **arguments))

    def _patiently(self, operation: Callable[[], T]) -> T:
        def with_news() -> T:
            self._lease.expect_news_within(self._config.runner.step_timeout)
            return operation()

        try:
            return outlast_outage(with_news, _OUTAGE_PATIENCE_S)
        except Unavailable:
            raise LeaseLost from None
        finally:
            self._lease.expect_news_within(self._config.runner.step_timeout)


def step_columns(step: Step) -> Jsonb | None:
    return record(
        {
            "id": step.id,
            **{name: getattr(step.place, name) for name in ("scope", "position", "name", "path")},
            "kind": step.kind,
            "fingerprint": step.fingerprint,
            "prompt_fingerprint": step.prompt_fingerprint,
            "usual_minutes": step.usual_minutes,
            "facts": step.facts and step.facts.model_dump(exclude_defaults=True),
            "decision": step.decision and step.decision.model_dump(exclude_defaults=True),
        }
    )


def _as_lost(charge: Charge | None, attempt: Attempt, doubt: str) -> Charge | None:
    if charge and attempt.if_lost and charge.kind != "hardware" and charge.basis == "estimated":
        return replace(max(charge, attempt.if_lost, key=lambda each: each.cost_usd), doubt=doubt)
    return charge


def _charge_columns(charge: Charge | None) -> dict[str, Any] | None:
    if charge is None:
        return None
    tokens = {name: getattr(charge.usage, name) for name in _TOKEN_COUNTS if charge.usage}
    return vars(charge) | {"usage": None} | tokens
