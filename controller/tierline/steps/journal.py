"""What the step loop writes down, and the protocol of whatever keeps it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, Protocol
from uuid import UUID

from tierline.base import errors
from tierline.wire.model import ModelRequest, Timing, Usage
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts, Path

StepKind = Literal["model", "tool", "map", "wait", "human", "sleep", "value"]
Role = Literal["answer", "repair", "judge"]
Basis = Literal["reported", "computed", "estimated"]


class Interrupt(BaseException):
    """Unwinds a workflow. Not an Exception, so that `except Exception` lets it pass."""


class LeaseLost(Interrupt):
    """The task was cancelled, or now belongs to another runner."""


class RunnerStopping(Interrupt):
    """The task goes back to the queue, to go on elsewhere."""


class Parked(Interrupt):
    """The task gives its thread back, and waits in the database for a signal or a time."""


class WorkflowFault(Interrupt):
    """The workflow broke a rule that replay depends on, so the task fails."""


class MoneyHeld(Exception):
    """A cap has room for this attempt only once other attempts settle."""


class OutOfMoney(Exception):
    """An attempt's worst case does not fit in what is left of a cap."""

    def __init__(self, message: str, *, can_be_raised: bool, is_overflow_cap: bool = False) -> None:
        super().__init__(message)
        self.is_overflow_cap = is_overflow_cap
        self.can_be_raised = can_be_raised
        """False for a task's own budget, which nothing changes while the task waits."""


class NotAdmitted(Exception):
    """A tier is passed over as `failing`, is `full`, or is `limited` for the moment."""

    def __init__(self, why: str, message: str) -> None:
        super().__init__(message)
        self.why = why


@dataclass(frozen=True)
class Allowance:
    """What a task has left; None for whatever has no limit."""

    usd: Decimal | None = None
    path: Path = field(default_factory=Path)


@dataclass(frozen=True)
class Task:
    id: UUID
    key: str | None
    workflow: str
    tenant: str
    feature: str
    data_class: str | None
    input: Any
    priority: int = 0
    has_latency_budget: bool = False
    purpose: Literal["serve", "eval"] = "serve"


@dataclass(frozen=True)
class Place:
    """Where a step stands in its task. Steps are matched to the journal by scope and position."""

    scope: str
    position: int
    """Counts from 1. Negative, and made from the step's input, for steps with no fixed order."""
    name: str
    path: str
    trail: list[UUID] | None = None
    """Gathers the attempts of work that runs beside other work, and so may not be critical."""


@dataclass(frozen=True)
class StepEnd:
    result: Any = None
    error: dict[str, str] | None = None

    @classmethod
    def failure(cls, error: errors.StepError) -> "StepEnd":
        return cls(error={"type": type(error).__name__, "message": str(error)})

    def unwrap(self, step_id: UUID) -> Any:
        """The first run and a replay both come through here, so they cannot differ."""
        if self.error:
            error: errors.StepError = getattr(errors, self.error["type"])(self.error["message"])
            error._step_id = step_id
            raise error
        return self.result


@dataclass(frozen=True)
class PastAnswer:
    id: UUID
    tier: str
    role: Role
    answer: Any
    problem: str | None
    """None while it awaits its judge."""


@dataclass(frozen=True)
class Recorded:
    """A step that an earlier run of the task began."""

    id: UUID
    path: str
    kind: StepKind
    fingerprint: str
    end: StepEnd | None
    answers: Sequence[PastAnswer] = ()
    """Those that an unfinished step has already paid for, in order."""


@dataclass(frozen=True)
class Step:
    id: UUID
    place: Place
    kind: StepKind
    fingerprint: str
    request: Any
    prompt_fingerprint: str | None = None
    facts: Facts | None = None
    decision: Decision | None = None
    usual_minutes: Decimal | None = None
    """What a question is charged if its answer gives none."""


@dataclass(frozen=True)
class Charge:
    kind: Literal["model", "hardware", "tool"]
    basis: Basis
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
    """Its module and name. The journal raises the hold to the highest fee that it has reported."""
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
    problem: str | None = None
    error_code: str | None = None
    is_tiers_fault: bool = False
    score: float | None = None
    check_passed: bool | None = None
    is_schema_error: bool = False
    tier_identity: dict[str, Any] | None = None
    inner_spans: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Signal:
    id: int
    value: Any


@dataclass(frozen=True)
class PersonsWork:
    is_rework: bool
    draft_step_id: UUID | None = None


class Journal(Protocol):
    """One run of one task. Any method may raise an Interrupt."""

    def recorded(self) -> Mapping[tuple[str, int], Recorded]:
        """Earlier runs' steps, by scope and position."""

    def open(self, step: Step, attempt: Attempt) -> None:
        """Record the intent and hold the money. Raises OutOfMoney, MoneyHeld or NotAdmitted."""

    def tracing(self, attempt: Attempt) -> AbstractContextManager[None]:
        """Inside it, an open attempt's span is the one in progress."""

    def settle(
        self, step: Step, attempt: Attempt, settlement: Settlement, end: StepEnd | None
    ) -> None:
        """Record the answer, its charge and, with `end`, the step's result, all or nothing."""

    def conclude(
        self, step: Step, attempt_id: UUID, problem: str | None, end: StepEnd | None
    ) -> None:
        """Accept or reject an answer that was settled as `judging`."""

    def allowance(self, place: Place) -> Allowance:
        """What the task has left, as a step at this place sees it."""

    def await_money(self, recheck_s: float) -> None:
        """When the task next parks, have a change of the caps, or this long, wake it."""

    def end_step(self, step: Step, end: StepEnd) -> None:
        """Finish a step that no attempt finished."""

    def pause(self, seconds: float) -> None:
        """Wait before trying again."""

    def begin_step(self, step: Step) -> None:
        """Record a step that will hold others."""

    def mark_critical(self, attempt_ids: list[UUID]) -> None:
        """These attempts, among others that ran beside them, are what the task waited for."""

    def poll(self, step: Step, timeout_s: float | None) -> Signal | StepEnd | None:
        """Begin or go on with a wait: its next signal, its end if time is up, or else None."""

    def take_signal(self, step: Step, signal: Signal, work: PersonsWork | None) -> bool:
        """End the step with this signal's value. False if another branch took it first."""

    def reject_signal(self, step: Step, signal: Signal, problem: str) -> None:
        """Set aside a signal that does not fit the step's type."""

    def give_up(self, fault: WorkflowFault) -> None:
        """Fail the task although its workflow will not unwind."""
