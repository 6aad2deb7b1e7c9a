"""What history recorded, as far as a replay needs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from tierline_policies.routing.answers import comparable
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts
from tierline_policies.routing.policy import Rule


class StepKey(NamedTuple):
    workflow: str
    step: str


class Tokens(NamedTuple):
    input: float
    output: float
    cached: float = 0
    cache_write: float = 0


class Spent(NamedTuple):
    usd: float
    ms: float


@dataclass(frozen=True)
class TierCard:
    """A tier of today's config."""

    price_usd: Callable[[Tokens, float], float]
    """Of a call with these tokens, which took so many milliseconds."""
    timeout_ms: float


@dataclass(slots=True, eq=False)
class Call:
    """An attempt at a step's answer. Its cost is at today's prices."""

    tier: str
    state: Literal["accepted", "rejected", "failed"]
    usd: float
    ms: float
    answer: str | None = None
    """None once it is erased."""
    score: float | None = None
    is_valid: bool = True
    """It was whole, and passed the schema and the check."""
    is_repair: bool = False
    is_audit: bool = False
    judging: Spent | None = None


@dataclass(slots=True, eq=False)
class PastStep:
    key: StepKey
    facts: Facts
    """With the bars of today's config."""
    rule: Rule | None
    decision: Decision
    calls: list[Call]
    served: Call | None
    """None if the step failed."""
    tokens: Tokens
    charged_usd: float
    label: str | None = None
    """Only one that would have come whether the answer was right or wrong."""
    gating: Spent | None = None
    gate_score: float | None = None
    later_tools_usd: float = 0
    branch: str = ""
    """Empty outside `run.map`."""
    is_critical: bool = True

    def spent(self, *, with_audits: bool) -> Spent:
        usd, ms = self.gating or (0.0, 0.0)
        for call in self.calls:
            if with_audits or not call.is_audit:
                usd += call.usd + (call.judging.usd if call.judging else 0)
                ms += call.ms + (call.judging.ms if call.judging else 0)
        return Spent(usd, ms)

    @property
    def last_tier(self) -> str | None:
        return next((call.tier for call in reversed(self.calls) if not call.is_audit), None)

    @property
    def is_erased(self) -> bool:
        return any(call.answer is None and call.state != "failed" for call in self.calls)


@dataclass(slots=True, eq=False)
class PastTask:
    """With its redos, as in reports."""

    steps: list[PastStep]
    cost_usd: float
    outcome: Literal["resolved", "unresolved", "pending"]
    latency_ms: float | None
    """Without its waits; None until it has finished."""
    is_reworked: bool = False
    rework_usd: float = 0


class Totals(NamedTuple):
    tasks: int
    cost_usd: float
    resolved: int
    finished: int
    reworked: int


@dataclass(frozen=True)
class History:
    tasks: Sequence[PastTask]
    tiers: Mapping[str, TierCard]
    tasks_per_day: float = 0
    """For the cap on audits."""
    whole: Totals | None = None
    """Of all the tasks selected, where `tasks` are a sample of them."""
    notes: Sequence[str] = ()

    def steps(self) -> Iterator[PastStep]:
        return (step for task in self.tasks for step in task.steps)


_remembered = lru_cache(maxsize=4096)(comparable)


def agree(one: str | None, other: str | None, compare: str | None) -> bool | None:
    """None if either is missing."""
    if one is None or other is None:
        return None
    return one == other or _remembered(one, compare) == _remembered(other, compare)
