"""Gets one answer from one tier: admission, hold, call, and retries after transport faults."""

import random
import time
from dataclasses import dataclass
from typing import Any, Literal
from uuid import uuid4

from tierline.base.payloads import fingerprint
from tierline.config.tier import Tier
from tierline.steps import pricing
from tierline.steps.execution import Execution
from tierline.steps.journal import (
    Admission,
    Attempt,
    NotAdmitted,
    Role,
    Settlement,
    Step,
    StepEnd,
)
from tierline.steps.model_call import Verdict
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest, Timing

_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 60
# These are about the request or the caller, and say nothing of the tier's health.
_NOT_THE_TIERS_FAULT = (
    "bad_request",
    "context_overflow",
    "unsupported",
    "rate_limited",
    "stopping",
)


@dataclass(frozen=True)
class Answered:
    """An open attempt, whose answer has still to be judged and settled."""

    attempt: Attempt
    answer: ModelAnswer


@dataclass
class TierCall:
    execution: Execution
    step: Step
    tier_name: str
    request: ModelRequest
    size: pricing.InputSize
    role: Role = "answer"
    is_last: bool = True
    """With no other tier to go to, a failing one is tried all the same."""
    has_stand_in: bool = False
    is_overflow: bool = False
    may_queue: bool = False
    """Past `max_queue_depth`."""
    is_audit: bool = False

    def __post_init__(self) -> None:
        self._tier: Tier = self.execution.config.tiers[self.tier_name]
        cap = self.request.max_output_tokens
        self._cap = min(cap, self._tier.max_output_tokens or cap)

    def ask(self, reason: str) -> Answered:
        """Raises EngineError, NotAdmitted or OutOfMoney."""
        for retry in range(0 if self.is_audit else self._tier.retries):
            try:
                return self._attempt(reason)
            except EngineError as error:
                is_soon = (error.retry_after_s or 0) <= _LONGEST_BACKOFF_S
                if not (error.retryable and is_soon) or (error.code == "down" and not self.is_last):
                    raise
                backoff_s = min(_FIRST_BACKOFF_S * 2**retry, _LONGEST_BACKOFF_S)
                self.execution.journal.pause(
                    error.retry_after_s or backoff_s * random.uniform(0.75, 1.25)
                )
                reason = f"retry after {error.code}"
        return self._attempt(reason)

    def settle(
        self,
        answered: Answered,
        verdict: Verdict,
        state: Literal["accepted", "rejected", "judging"],
        end: StepEnd | None,
    ) -> None:
        answer = answered.answer
        settlement = Settlement(
            state,
            answer.timing,
            charge=pricing.charge_for(self._tier, self.size, answer, self._cap),
            answer=content_of(answer),
            score=answer.confidence,
            problem=verdict.problem,
            check_passed=verdict.check_passed,
            is_schema_error=verdict.is_schema_error,
            tier_identity=self._tier.identity(answer.weights),
            inner_spans=answer.spans,
        )
        self.execution.journal.settle(self.step, answered.attempt, settlement, end)

    def _attempt(self, reason: str) -> Answered:
        tier, engine = self._tier, self.execution.engines[self.tier_name]
        request = self.request.model_copy(
            update={"max_output_tokens": self._cap, "tenant": self.execution.task.tenant}
        )
        attempt = Attempt(
            id=uuid4(),
            reason=reason,
            timeout_s=tier.timeout,
            hold_usd=pricing.hold_usd(tier, self.size, self._cap),
            if_lost=pricing.charge_if_lost(tier, self.size, self._cap),
            tier=self.tier_name,
            provider=tier.provider,
            model=tier.model,
            region=tier.region,
            machine=self.execution.config.machine_of(self.tier_name),
            is_remote=not tier.has_workers,
            role=self.role,
            is_audit=self.is_audit,
            is_overflow=self.is_overflow,
            estimated_tokens=self.size.likely_tokens,
            admission=self._admission(),
            request=request,
        )
        with self.execution.monitor.calling(self.tier_name):
            waited_ms = self._open(attempt)
            try:
                with self.execution.journal.tracing(attempt):
                    answer = engine.call(
                        request, attempt_id=str(attempt.id), timeout_s=tier.timeout
                    )
            except EngineError as error:
                self._settle_failure(attempt, error, waited_ms)
                raise
        return Answered(
            attempt, answer.model_copy(update={"timing": _after(waited_ms, answer.timing)})
        )

    def _admission(self) -> Admission:
        tier = self._tier
        most_queued = None
        if tier.max_queue_depth and not self.may_queue:
            instances = self.execution.engines[self.tier_name].load().instances or tier.instances
            most_queued = tier.max_queue_depth * instances
        return Admission(
            may_pass_over=not self.is_last,
            most_queued=most_queued,
            most_at_once=tier.max_concurrency,
            requests_per_minute=tier.max_requests_per_minute,
            tokens_per_minute=tier.max_tokens_per_minute,
            tokens=self.size.likely_tokens + self._cap,
        )

    def _open(self, attempt: Attempt) -> float:
        """Returns the milliseconds spent waiting for the tier's limits."""
        started_s = time.perf_counter()
        waited_s = 0.0
        while True:
            try:
                self.execution.open(self.step, attempt)
                return waited_s * 1000
            except NotAdmitted as refusal:
                will_wait = not (self.has_stand_in or self.is_audit)
                if refusal.why != "limited" or not will_wait or waited_s > attempt.timeout_s:
                    raise
            self.execution.journal.pause(min(0.02 + waited_s / 4, 0.25) * random.uniform(0.5, 1.5))
            waited_s = time.perf_counter() - started_s

    def _settle_failure(self, attempt: Attempt, error: EngineError, waited_ms: float) -> None:
        partial = error.partial
        failed = Settlement(
            "failed",
            _after(waited_ms, error.timing),
            charge=pricing.charge_for(self._tier, self.size, partial, self._cap)
            if partial
            else None,
            answer=content_of(partial) if partial else None,
            problem=str(error),
            error_code=error.code,
            is_tiers_fault=error.code not in _NOT_THE_TIERS_FAULT,
            tier_identity=self._tier.identity(partial.weights) if partial else None,
            inner_spans=partial.spans if partial else (),
        )
        self.execution.journal.settle(self.step, attempt, failed, None)


def tier_fingerprint(identity: dict[str, Any]) -> str:
    return fingerprint(identity)[:16]


def content_of(answer: ModelAnswer) -> dict[str, Any]:
    kept = {"text", "tool_calls", "finish_reason", "usage"}
    return answer.model_dump(mode="json", include=kept, exclude_defaults=True)


def _after(waited_ms: float, timing: Timing) -> Timing:
    if not waited_ms:
        return timing
    first_token_ms = timing.first_token_ms and timing.first_token_ms + waited_ms
    later = {"queue_ms": timing.queue_ms + waited_ms, "first_token_ms": first_token_ms}
    return timing.model_copy(update=later)
