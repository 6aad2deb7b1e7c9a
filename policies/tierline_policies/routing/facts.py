"""What a policy may know about a step. Stored with the step, so a decision can be made again."""

from decimal import Decimal

from pydantic import BaseModel


class Path(BaseModel, frozen=True):
    """Time and trips: those that a task has left, or those that a tier would take."""

    total_ms: float | None = None
    network_ms: float | None = None
    hops: int | None = None


class TierFacts(BaseModel, frozen=True):
    bar: str | None = None
    """Why the config keeps this step from the tier: residency, tenant access, images or size."""
    is_hardware: bool = False
    """Priced by the hour, so that no cap stops it."""
    is_learned: bool = False
    queue_depth: float = 0
    """Tierline's calls in flight, for each instance."""
    server_queue_depth: float | None = None
    kv_cache_use: float | None = None
    path: Path = Path()
    """The prediction for this step and the rest of its task, were this tier to serve."""
    own_step: Path = Path()
    """The prediction for this step alone, which is about what judging it would add."""


class Facts(BaseModel, frozen=True):
    workflow: str
    step: str
    kind: str = "generate"
    tenant: str
    feature: str
    data_class: str | None = None
    other_data_class: str | None = None
    """The workflow's, when the submitter gave one too. A rule on either matches."""
    redacted_from: list[str] = []
    """The task's own classes, when the workflow has redacted this step down to `data_class`."""
    priority: int = 0
    input_tokens: int
    """An estimate: tiers tokenise differently, and the decision comes before any of them."""
    max_output_tokens: int
    tools: bool = False
    images: bool = False
    has_choices: bool = False
    """Whether the answer is one of a fixed set, as a learned tier needs."""
    checked: bool = False
    """Whether the workflow gave the step a `check`."""
    turn: int | None = None
    """Counts an agent's turns from 1; None outside an agent."""
    budget_left_usd: Decimal | None = None
    """Under the tightest cap. None with no cap, or when the policy does not ask."""
    left: Path = Path()
    """Of the task's latency budget; None for each part that has no limit."""
    tiers: dict[str, TierFacts] = {}

    @property
    def data_classes(self) -> list[str]:
        return [name for name in (self.data_class, self.other_data_class) if name]

    @property
    def time_left_ms(self) -> float | None:
        return self.left.total_ms
