"""Gets one answer from one tier: admission, hold, call, and retries after transport faults."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any
from uuid import UUID, uuid4

from tierline.base.backoff import backoff_s
from tierline.base.errors import one_line
from tierline.base.payloads import fingerprint
from tierline.steps import pricing
from tierline.steps.attempts import Admission, Attempt, OpenAttempt, Role, Settlement, attempting
from tierline.steps.context import StepContext
from tierline.steps.model_call import ModelCall, Verdict
from tierline.steps.step import Step, StepEnd
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest, Timing
from tierline_policies.routing.actions import Ask, Route
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.reasons import Reason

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
class ModelStep:
    """A model step that has been decided."""

    context: StepContext
    record: Step
    call: ModelCall
    route: Route

    def with_decision(self, decision: Decision) -> "ModelStep":
        record = replace(self.record, decision=decision)
        return replace(self, record=record, route=self.route._replace(decision=decision))


@dataclass
class Reply:
    """An open attempt's answer, and what is made of it."""

    attempt_id: UUID
    answer: ModelAnswer
    verdict: Verdict = field(default_factory=Verdict)
    awaits_ruling: bool = False
    end: StepEnd | None = None


@dataclass
class TierCall:
    step: ModelStep
    ask: Ask
    request: ModelRequest
    role: Role
    is_audit: bool = False

    def __post_init__(self) -> None:
        call, request = self.step.call, self.request
        self._context = self.step.context
        self._tier = self._context.config.tiers[self.ask.tier]
        cap = request.max_output_tokens
        self._cap = min(cap, self._tier.max_output_tokens or cap)
        is_as_asked = request.messages == call.request.messages
        self._size = call.size if is_as_asked else pricing.InputSize.of(request)
        # With no other tier to go to, a failing one is tried all the same.
        self._is_last_resort = self.ask.is_last and not self.ask.has_fallback

    @contextmanager
    def reply(self, reason: str) -> Iterator[Reply]:
        """It is settled as the block leaves it. Raises EngineError or Refused."""
        context = self._context
        may_wait = not (self.ask.has_fallback or self.is_audit)
        for retry in count():
            attempt = attempting(
                context.attempts, self.step.record, self._attempt(reason), waits_for_limits=may_wait
            )
            with ExitStack() as until_settled:
                with context.monitor.calling(self.ask.tier):
                    held = until_settled.enter_context(attempt)
                    answer = self._call(held)
                if isinstance(answer, ModelAnswer):
                    yield from self._hand_over(held, Reply(held.attempt.id, answer))
                    return
            context.attempts.pause(self._backoff_s(answer, retry))
            reason = f"retry after {answer.code}"

    def _attempt(self, reason: str) -> Attempt:
        context, name, tier = self._context, self.ask.tier, self._tier
        most_queued = None
        if tier.max_queue_depth and not self.ask.may_queue:
            instances = context.engines[name].load().instances or tier.instances
            most_queued = tier.max_queue_depth * instances
        return Attempt(
            id=uuid4(),
            reason=reason,
            timeout_s=tier.timeout,
            hold_usd=pricing.hold_usd(tier, self._size, self._cap),
            if_lost=pricing.charge_if_lost(tier, self._size, self._cap),
            tier=name,
            provider=tier.provider,
            model=tier.model,
            region=tier.region,
            machine=context.config.machine_of(name),
            is_remote=not tier.has_workers,
            role=self.role,
            is_audit=self.is_audit,
            is_overflow=self.ask.is_overflow,
            estimated_tokens=self._size.likely_tokens,
            admission=Admission(
                may_pass_over=not self._is_last_resort,
                most_queued=most_queued,
                most_at_once=tier.max_concurrency,
                requests_per_minute=tier.max_requests_per_minute,
                tokens_per_minute=tier.max_tokens_per_minute,
                tokens=self._size.likely_tokens + self._cap,
            ),
            request=self.request.model_copy(
                update={"max_output_tokens": self._cap, "tenant": context.task.tenant}
            ),
        )

    def _call(self, held: OpenAttempt) -> ModelAnswer | EngineError:
        attempt, engine = held.attempt, self._context.engines[self.ask.tier]
        assert attempt.request
        try:
            with self._context.attempts.tracing(attempt):
                return engine.call(
                    attempt.request, attempt_id=str(attempt.id), timeout_s=attempt.timeout_s
                )
        except EngineError as error:
            held.settlement = Settlement(
                "failed",
                _after(held.waited_ms, error.timing),
                problem=str(error),
                error_code=error.code,
                is_tiers_fault=error.code not in _NOT_THE_TIERS_FAULT,
                **(self._bought(error.partial) if error.partial else {}),
            )
            return error

    def _hand_over(self, held: OpenAttempt, reply: Reply) -> Iterator[Reply]:
        try:
            yield reply
        except BaseException as error:
            # Such as a check's sys.exit(). It ends the task, but the answer is paid for.
            reply.verdict = Verdict(Reason.CHECK, f"its check raised {one_line(error)}")
            raise
        finally:
            answer, verdict = reply.answer, reply.verdict
            held.end = reply.end
            held.settlement = Settlement(
                "rejected" if verdict.reason else "judging" if reply.awaits_ruling else "accepted",
                _after(held.waited_ms, answer.timing),
                score=answer.confidence,
                rejection=verdict.reason,
                problem=verdict.problem or None,
                check_passed=verdict.check_passed,
                **self._bought(answer),
            )

    def _bought(self, answer: ModelAnswer) -> dict[str, Any]:
        """The fields of a settlement that a whole answer and a partial one both have."""
        return {
            "charge": pricing.charge_for(self._tier, self._size, answer, self._cap),
            "answer": content_of(answer),
            "tier_identity": self._tier.identity(answer.weights),
            "inner_spans": answer.spans,
        }

    def _backoff_s(self, error: EngineError, retry: int) -> float:
        """Raises the error if there is to be no retry."""
        has_retries = retry < self._tier.retries and not self.is_audit
        is_soon = (error.retry_after_s or 0) <= _LONGEST_BACKOFF_S
        is_passed_over = error.code == "down" and not self._is_last_resort
        if not (has_retries and error.retryable and is_soon) or is_passed_over:
            raise error
        usual_s = backoff_s(retry, _FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)
        return error.retry_after_s or usual_s * random.uniform(0.75, 1.25)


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
