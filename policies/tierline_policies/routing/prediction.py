"""Predicts what a task has still to wait for, were a given tier to serve it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierline_policies.routing.facts import Path


@dataclass(frozen=True)
class Speed:
    """A tier's recent measurements."""

    queue_ms: float
    work_ms: float
    """The mean for one call."""
    round_trip_ms: float
    prefill_ms_per_token: float
    decode_ms_per_token: float


@dataclass(frozen=True)
class Leg:
    """A step that is still to come, as a typical earlier task ran it."""

    position: int
    name: str
    route: Sequence[str]
    input_tokens: int
    output_tokens: int
    total_ms: float = 0
    network_ms: float = 0
    hops: int = 0


def predict(
    tier: str, speed: Speed | None, is_remote: bool, depth: float, legs: Sequence[Leg]
) -> Path:
    """Legs that could go to the tier are put on it; the others take as long as they did."""
    on_tier = [leg for leg in legs if tier in leg.route]
    elsewhere = [leg for leg in legs if tier not in leg.route]
    hops = is_remote * len(on_tier) + sum(leg.hops for leg in elsewhere)
    if speed is None:
        return Path(hops=hops)
    # A local model takes one call at a time, so its wait follows from the queue as it is now.
    wait_ms = (speed.queue_ms if is_remote else depth * speed.work_ms) + speed.round_trip_ms
    prefill_ms = speed.prefill_ms_per_token * sum(leg.input_tokens for leg in on_tier)
    decode_ms = speed.decode_ms_per_token * sum(leg.output_tokens for leg in on_tier)
    elsewhere_ms = sum(leg.total_ms for leg in elsewhere)
    return Path(
        total_ms=wait_ms * len(on_tier) + prefill_ms + decode_ms + elsewhere_ms,
        network_ms=speed.round_trip_ms * len(on_tier) + sum(leg.network_ms for leg in elsewhere),
        hops=hops,
    )
