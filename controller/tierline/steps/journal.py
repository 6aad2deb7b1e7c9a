"""The journal: what lets a task be replayed after a crash, and parked while it waits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from uuid import UUID

from tierline.steps.attempts import Attempts, PastAnswer
from tierline.steps.step import Step, StepEnd, StepKind, WorkflowFault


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
class Signal:
    id: int
    value: Any


@dataclass(frozen=True)
class PersonsWork:
    is_rework: bool
    draft_step_id: UUID | None = None


class Journal(Attempts, Protocol):
    def recorded(self) -> Mapping[tuple[str, int], Recorded]:
        """Earlier runs' steps, by scope and position."""

    def await_money(self, recheck_s: float) -> None:
        """When the task next parks, have a change of the caps, or this long, wake it."""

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
