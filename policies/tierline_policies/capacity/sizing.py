"""Whether an option can serve a step, and how many instances it takes."""

import math
from collections.abc import Sequence

from tierline_policies.capacity.model import SECONDS_PER_MONTH, Offer, Step

_BAR_FOR_A_MOVE = 0.9


def ceil(number: float) -> int:
    """Rounding noise must not buy an instance."""
    return math.ceil(round(number, 9))


class Placement:
    """A step on an option."""

    def __init__(self, step: Step, offer: Offer) -> None:
        self.step = step
        self.offer = offer
        self.one_request_s: float | None = None
        """For a request of p95 size, with nothing ahead of it."""
        if offer.tokens_per_s or offer.prefill_tokens_per_s:
            prompt = max(step.p95_context_tokens - step.p95_output_tokens, step.input_tokens)
            self.one_request_s = offer.network_s + offer.work_s(prompt, step.p95_output_tokens)
        self.ruled_out = _objections(step, offer, self.one_request_s)
        work_s = offer.work_s(step.input_tokens, step.output_tokens) if offer.hardware else 0
        self.instance_s_per_call = work_s / offer.slots
        self.busy_instances = step.calls_per_month * self.instance_s_per_call / SECONDS_PER_MONTH
        again_usd = 0 if offer is step.api else offer.rejected_share * step.api.usd_per_call
        self.token_usd_per_call = offer.usd_per_call + again_usd
        """Its own tokens, and the API's for the answers that are rejected."""

    @property
    def decode_instances(self) -> int:
        """ceil(peak concurrency x mean output tokens / tokens a second / latency target)"""
        step = self.step
        instance_s = self.offer.decode_s(step.output_tokens) / self.offer.slots
        return ceil(step.peak_concurrency * instance_s / step.latency_target_s)

    @property
    def is_trusted(self) -> bool:
        """No step is moved to an option of unknown quality, except to the API to compare with."""
        is_usual = self.offer.name in (self.step.today, self.step.api.name)
        return is_usual or self.offer.quality is not None


def _objections(step: Step, offer: Offer, one_request_s: float | None) -> list[str]:
    reasons = [offer.barred] if offer.barred else []
    if one_request_s is not None and round(one_request_s, 9) > step.latency_target_s:
        reasons.append(
            f"one p95 request takes {round(one_request_s, 2 if one_request_s > 1 else 4):,g} s, "
            f"over the target of {step.latency_target_s:,g} s"
        )
    if offer.context_tokens and step.p95_context_tokens > offer.context_tokens:
        reasons.append(
            f"the p95 context of {step.p95_context_tokens:,.0f} tokens "
            f"is over its {offer.context_tokens:,.0f}"
        )
    if offer.quality is not None and offer.quality < (bar := _quality_bar(step, offer)):
        reasons.append(f"its quality of {offer.quality:.1%} is below the bar of {bar:.1%}")
    return reasons


def _quality_bar(step: Step, offer: Offer) -> float:
    """With none set, a step still does not move to what is known to answer it badly."""
    if step.quality_bar is not None:
        return step.quality_bar
    if offer.name in (step.today, step.api.name):
        return 0
    return min(_BAR_FOR_A_MOVE, step.api.quality or 1)


def instances_needed(placements: Sequence[Placement], joint_peak: float | None) -> float:
    """Unrounded, with prefill: to clear the peak within the targets, and to keep up on average.

    Steps seldom peak together, so the joint peak is filled with the heaviest requests first.
    """

    def weight(placement: Placement) -> float:
        return placement.instance_s_per_call / placement.step.latency_target_s

    largest = max(placement.step.peak_concurrency for placement in placements)
    room = math.inf if joint_peak is None else max(joint_peak, largest)
    at_peak = 0.0
    for placement in sorted(placements, key=weight, reverse=True):
        requests = min(placement.step.peak_concurrency, room)
        at_peak += requests * weight(placement)
        room -= requests
    return max(at_peak, sum(placement.busy_instances for placement in placements))
