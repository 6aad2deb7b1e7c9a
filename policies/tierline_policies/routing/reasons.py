"""Why a tier's turn did not end a step. Code goes by these, and never by a message's words."""

from enum import StrEnum, auto


class Reason(StrEnum):
    """A rejected attempt stores its reason, so a value never changes."""

    EMPTY = auto()
    CUT_OFF = auto()
    SCHEMA = auto()
    """The answer, or a tool call in it, has the wrong shape."""
    NO_TOOL_CALL = auto()
    CHECK = auto()
    JUDGE = auto()

    REFUSAL = auto()
    """By the model, or by its provider's filter."""
    UNSURE = auto()
    """Its score is below the threshold, or it abstained."""
    UNPROVEN = auto()
    """Whatever its score, no certificate or trained gate vouches for it."""
    UNJUDGED = auto()
    """Its judge could not serve."""

    SKIPPED = auto()

    DOWN = auto()
    FULL = auto()
    LIMITED = auto()
    """At a limit on its calls or tokens, which soon has room again."""

    TASK_BUDGET = auto()
    CAP = auto()
    OVERFLOW_CAP = auto()


REPAIRABLE = frozenset(
    {Reason.EMPTY, Reason.CUT_OFF, Reason.SCHEMA, Reason.NO_TOOL_CALL, Reason.CHECK, Reason.JUDGE}
)
REJECTED = REPAIRABLE | {Reason.REFUSAL, Reason.UNSURE, Reason.UNPROVEN, Reason.UNJUDGED}
UNAVAILABLE = frozenset({Reason.DOWN, Reason.FULL, Reason.LIMITED})
OUT_OF_MONEY = frozenset({Reason.TASK_BUDGET, Reason.CAP, Reason.OVERFLOW_CAP})
