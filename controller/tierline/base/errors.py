"""Errors that users see. Each message is one line that names the cause and the fix."""

import difflib
import math
from collections.abc import Iterable
from typing import Any
from uuid import UUID

from tierline.base.secrets import hide

# Characters. It is stored with the task, listed, sent to webhooks and shown to an agent's model.
_LONGEST_MESSAGE = 4000


class TierlineError(Exception):
    """The base of every error that Tierline raises on purpose."""

    def __str__(self) -> str:
        return hide(super().__str__())


class ConfigError(TierlineError):
    """A config file, a policy, a workflow's definition or the environment is wrong."""


class InvalidRequest(TierlineError):
    """A submission, an outcome or an input file is wrong; sending it again will not help."""


class NotFound(TierlineError):
    """No task has that id or key."""


class Forbidden(TierlineError):
    """The key's role or tenant does not allow it."""


class Conflict(TierlineError):
    """The request does not fit what is already stored, such as a key used for another task."""


class Unavailable(TierlineError):
    """Tierline, its database or its broker cannot be reached; trying again may help."""


class Overloaded(Unavailable):
    """A limit that waiting lifts. Nothing was done, so the request may be sent again."""

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.retry_after_s = max(math.ceil(retry_after_s), 1)


class TaskFailed(TierlineError):
    """The task whose result was asked for failed or was cancelled."""


class StepError(TierlineError):
    """A step failed. A workflow may catch it; it is journalled, and raised again on replay."""

    _step_id: UUID | None = None


class AnswerRejected(StepError):
    """Every answer that the route gave failed the step's schema or its check."""


class TierUnavailable(StepError):
    """No tier on the step's route could, or was allowed to, serve it."""


class BudgetExceeded(StepError):
    """The step's worst-case cost does not fit in what is left of a cap."""


class ToolError(StepError):
    """A tool raised, timed out, or may not get this task's data."""


class AgentStopped(StepError):
    """An agent was stopped before it gave a final answer."""


class BranchesFailed(StepError):
    """Some items of a `run.map` raised. Every other item has finished."""

    def __init__(self, message: str, results: list[Any], errors: dict[int, Exception]) -> None:
        super().__init__(message)
        self.results = results
        """In the items' order, with None for each that raised."""
        self.errors = errors
        """By the item's index."""


# In HTTP. The server reads it one way, and the client the other.
STATUS_OF: dict[type[TierlineError], int] = {
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    InvalidRequest: 422,
    Overloaded: 429,
    Unavailable: 503,
}


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """The fix for a name that is not among `choices`."""
    known = sorted(choices)
    if close := difflib.get_close_matches(wrong, known, n=1):
        return f"did you mean '{close[0]}'?"
    return f"use one of: {', '.join(known)}" if known else "none is defined"


def one_line(error: BaseException) -> str:
    """An exception that is not ours, as `Type: message` on a single line."""
    message = " ".join(hide(str(error)).split())
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:_LONGEST_MESSAGE]}..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
