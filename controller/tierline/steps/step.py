"""A task's steps, how one ends, and what stops a task between two."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

from tierline.base import errors
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts

StepKind = Literal["model", "tool", "map", "wait", "human", "sleep", "value"]
FAILED_STEP_HEADER = "x-tierline-failed-step"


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


def steps_at_fault(error: BaseException) -> list[UUID]:
    """Those that a retry runs again: its causes, and not what it was merely raised after."""
    waiting: list[BaseException | None] = [error]
    seen, ids = set(), []
    while waiting:
        if (link := waiting.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        headers = getattr(getattr(link, "response", None), "headers", None)
        if isinstance(link, errors.StepError) and link._step_id:
            ids.append(link._step_id)
        elif isinstance(headers, Mapping) and FAILED_STEP_HEADER in headers:
            ids.append(UUID(headers[FAILED_STEP_HEADER]))
        elif isinstance(link, errors.BranchesFailed):
            waiting += link.errors.values()
        else:
            waiting += link.exceptions if isinstance(link, BaseExceptionGroup) else [link.__cause__]
    return ids
