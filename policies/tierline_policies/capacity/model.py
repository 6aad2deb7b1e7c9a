"""What a plan is made from. Money is float here: a plan is an estimate, and posts no charge."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

Kind = Literal["cpu", "gpu", "api"]

HOURS_PER_MONTH = 730
SECONDS_PER_MONTH = HOURS_PER_MONTH * 3600


@dataclass(frozen=True)
class Hardware:
    """One instance. Options that have the same `name` here share instances."""

    name: str
    usd_per_hour: float
    """Rent, or the running costs of what is bought."""
    purchase_usd: float = 0
    lifetime_years: float = 3

    @property
    def running_usd_per_month(self) -> float:
        return self.usd_per_hour * HOURS_PER_MONTH

    @property
    def usd_per_month(self) -> float:
        return self.running_usd_per_month + self.purchase_usd / self.lifetime_years / 12


@dataclass(frozen=True)
class Offer:
    """One option, as it would serve one step. None is unknown."""

    name: str
    kind: Kind
    hardware: Hardware | None = None
    usd_per_call: float = 0
    tokens_per_s: float | None = None
    """Of one request. None for hardware that writes no tokens, as a learned tier."""
    prefill_tokens_per_s: float | None = None
    """None where `tokens_per_s` was timed over whole calls."""
    slots: float = 1
    """Requests that an instance serves at once, each at that speed."""
    cached_share: float = 0
    network_s: float = 0
    context_tokens: float | None = None
    quality: float | None = None
    rejected_share: float = 0
    """These calls are paid for again, on the API."""
    barred: str | None = None

    def decode_s(self, output_tokens: float) -> float:
        return output_tokens / self.tokens_per_s if self.tokens_per_s else 0

    def work_s(self, input_tokens: float, output_tokens: float) -> float:
        rate = self.prefill_tokens_per_s
        prefill_s = input_tokens * (1 - self.cached_share) / rate if rate else 0
        return prefill_s + self.decode_s(output_tokens)


@dataclass(frozen=True)
class Step:
    name: str
    calls_per_month: float
    input_tokens: float
    output_tokens: float
    p95_context_tokens: float
    p95_output_tokens: float
    peak_concurrency: float
    latency_target_s: float
    quality_bar: float | None
    offers: tuple[Offer, ...]
    """The first is the API that the others are compared with."""
    today: str
    """The option that gives most of its answers now."""

    @property
    def api(self) -> Offer:
        return self.offers[0]

    def with_tokens_times(self, factor: float) -> Self:
        """As many requests, arriving as they do now, each with that many times the tokens."""
        return replace(
            self,
            input_tokens=self.input_tokens * factor,
            output_tokens=self.output_tokens * factor,
            p95_context_tokens=self.p95_context_tokens * factor,
            p95_output_tokens=self.p95_output_tokens * factor,
            offers=tuple(replace(o, usd_per_call=o.usd_per_call * factor) for o in self.offers),
        )


@dataclass(frozen=True)
class Shared:
    """What all steps have in common."""

    people_usd_per_month: Mapping[Kind, float]
    """To operate each kind, however many steps and instances use it."""
    peak_concurrency: float | None = None
    """Of all steps together. None takes their peaks to coincide."""
