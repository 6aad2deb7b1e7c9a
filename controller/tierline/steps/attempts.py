"""An attempt holds its worst case against every cap, makes one call, and settles."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count
from typing import Any, Literal, Protocol
from uuid import UUID

from tierline.base.backoff import backoff_s
from tierline.steps.step import Interrupt, Place, Step, StepEnd
from tierline.wire.model import ModelRequest, Timing, Usage
from tierline_policies.routing.facts import Path
from tierline_policies.routing.reasons import OUT_OF_MONEY, Reason

Role = Literal["answer", "repair", "judge"]


class MoneyHeld(Exception):
    """A cap has room for this attempt only once other attempts settle."""


class Refused(Exception):
    """An attempt's tier does not admit it, or its worst case does not fit a cap."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.shortfall = message if reason in OUT_OF_MONEY else None


@dataclass(frozen=True)
class Allowance:
    """What a task has left; None for whatever has no limit."""

    usd: Decimal | None = None
    path: Path = field(default_factory=Path)


@dataclass(frozen=True)
class Charge:
    kind: Literal["model", "hardware", "tool"]
    basis: Literal["reported", "computed", "estimated"]
    cost_usd: Decimal
    usage: Usage | None = None
    price: dict[str, Any] | None = None
    busy_ms: Decimal | None = None
    doubt: str | None = None
    """Why it is an estimate."""
    is_metered: bool = False
    """The server's own final counts are behind it, so caps count an estimate at its cost."""


@dataclass(frozen=True)
class Admission:
    may_pass_over: bool
    most_queued: int | None
    most_at_once: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    tokens: int


@dataclass(frozen=True)
class Attempt:
    """One call to one tier or tool."""

    id: UUID
    reason: str
    timeout_s: float
    hold_usd: Decimal
    """The worst case, held against every cap. Zero for hardware, which no cap governs."""
    if_lost: Charge | None
    """What is charged if the runner dies before settling."""
    tool: str | None = None
    """Its module and name. Its hold is raised to the highest fee that it has reported."""
    tier: str | None = None
    provider: str | None = None
    model: str | None = None
    region: str | None = None
    machine: str | None = None
    is_remote: bool = False
    role: Role = "answer"
    is_audit: bool = False
    is_overflow: bool = False
    estimated_tokens: int | None = None
    admission: Admission | None = None
    request: ModelRequest | None = None


@dataclass(frozen=True)
class Settlement:
    state: Literal["accepted", "rejected", "judging", "failed"]
    timing: Timing
    charge: Charge | None = None
    answer: Any = None
    rejection: Reason | None = None
    problem: str | None = None
    error_code: str | None = None
    is_tiers_fault: bool = False
    score: float | None = None
    check_passed: bool | None = None
    tier_identity: dict[str, Any] | None = None
    inner_spans: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class PastAnswer:
    id: UUID
    rejection: Reason | None
    tier: str
    role: Role
    answer: Any
    problem: str | None
    """None while it awaits its judge."""


class Attempts(Protocol):
    """The books of one run of one task. Any method may raise an Interrupt."""

    def allowance(self, place: Place) -> Allowance:
        """What the task has left, as a step at this place sees it."""

    def hold(self, step: Step, attempt: Attempt) -> None:
        """Record the intent and hold the money. Raises Refused or MoneyHeld."""

    def tracing(self, attempt: Attempt) -> AbstractContextManager[None]:
        """Inside it, an open attempt's span is the one in progress."""

    def settle(self, attempt: Attempt, settlement: Settlement, end: StepEnd | None) -> None:
        """Record the answer, its charge and, with `end`, the step's result, all or nothing."""

    def conclude(
        self, attempt_id: UUID, rejection: Reason | None, problem: str, end: StepEnd | None
    ) -> None:
        """Accept or reject an answer that was settled as `judging`."""

    def write_step(self, step: Step, end: StepEnd | None) -> None:
        """Finish a step that no attempt finished or, with no `end`, record that it has begun."""

    def pause(self, seconds: float) -> None:
        """Wait before trying again."""


@dataclass
class OpenAttempt:
    attempt: Attempt
    waited_ms: float
    """For its tier's limits."""
    settlement: Settlement | None = None
    end: StepEnd | None = None


@contextmanager
def attempting(
    attempts: Attempts, step: Step, attempt: Attempt, *, waits_for_limits: bool = False
) -> Iterator[OpenAttempt]:
    """Holds on entry, and settles on exit, even if the block raises. Raises Refused.

    After an Interrupt, or with no settlement, the hold expires and is charged as lost.
    """
    started_s, waited_s = time.perf_counter(), 0.0
    retries = count()
    while True:
        try:
            attempts.hold(step, attempt)
            break
        except MoneyHeld:
            # Ends, since every hold is settled or expires by its attempt's deadline.
            attempts.pause(backoff_s(next(retries), 0.02, 1))
        except Refused as refusal:
            may_wait = waits_for_limits and waited_s <= attempt.timeout_s
            if not (may_wait and refusal.reason is Reason.LIMITED):
                raise
            attempts.pause(min(0.02 + waited_s / 4, 0.25) * random.uniform(0.5, 1.5))
            waited_s = time.perf_counter() - started_s
    if step.place.trail is not None:
        step.place.trail.append(attempt.id)
    held = OpenAttempt(attempt, waited_s * 1000)
    try:
        yield held
    except Interrupt:
        held.settlement = None
        raise
    finally:
        if held.settlement:
            attempts.settle(attempt, held.settlement, held.end)
