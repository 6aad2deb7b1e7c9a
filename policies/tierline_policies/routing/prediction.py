"""Predicts what a task has still to wait for, were a given tier to serve it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierline_policies.routing.facts import Path


@dataclass(frozen=True)
class Speed:
    """A tier's recent measurements."""

    queue_ms: float
    round_trip_ms: float
    prefill_ms_per_token: float
    decode_ms_per_token: float

    def step_ms(self, input_tokens: int, output_tokens: int) -> float:
        work_ms = (
            input_tokens * self.prefill_ms_per_token + output_tokens * self.decode_ms_per_token
        )
        return self.queue_ms + self.round_trip_ms + work_ms


@dataclass(frozen=True)
class Leg:
    """A step that is still to come, as a typical earlier task ran it."""

    route: Sequence[str]
    input_tokens: int
    output_tokens: int
    total_ms: float = 0
    network_ms: float = 0
    hops: int = 0


def predict(tier: str, speed: Speed | None, is_remote: bool, legs: Sequence[Leg]) -> Path:
    """Legs that could go to the tier are put on it; the others take as long as they did."""
    on_tier = [leg for leg in legs if tier in leg.route]
    elsewhere = [leg for leg in legs if tier not in leg.route]
    hops = is_remote * len(on_tier) + sum(leg.hops for leg in elsewhere)
    if speed is None:
        return Path(hops=hops)
    return Path(
        total_ms=sum(speed.step_ms(leg.input_tokens, leg.output_tokens) for leg in on_tier)
        + sum(leg.total_ms for leg in elsewhere),
        network_ms=speed.round_trip_ms * len(on_tier) + sum(leg.network_ms for leg in elsewhere),
        hops=hops,
    )
