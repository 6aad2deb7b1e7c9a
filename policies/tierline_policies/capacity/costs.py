"""What steps cost on an option in a month, from what volume it is cheaper, and when it pays."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tierline_policies.capacity.model import SECONDS_PER_MONTH, Hardware, Kind, Shared
from tierline_policies.capacity.sizing import Placement, ceil, instances_needed


class Pool:
    """Instances of one kind of hardware, paid for around the clock, and the steps on them."""

    def __init__(self, hardware: Hardware, placements: Sequence[Placement], shared: Shared) -> None:
        self.hardware = hardware
        self.placements = placements
        self.needed = instances_needed(placements, shared.peak_concurrency)
        self.instances = max(ceil(self.needed), 1)
        self.utilisation = sum(p.busy_instances for p in placements) / self.instances
        self.usd = self.instances * hardware.usd_per_month


class Bill:
    """A month of some steps, each on its option."""

    def __init__(self, placements: Sequence[Placement], shared: Shared) -> None:
        by_hardware: dict[Hardware, list[Placement]] = defaultdict(list)
        for placement in placements:
            if placement.offer.hardware:
                by_hardware[placement.offer.hardware].append(placement)
        self.placements = placements
        self.calls = sum(p.step.calls_per_month for p in placements)
        self.pools = [Pool(hardware, own, shared) for hardware, own in by_hardware.items()]
        self.purchase_usd = sum(pool.instances * pool.hardware.purchase_usd for pool in self.pools)

        people = shared.people_usd_per_month
        self.people_usd_by_kind = {kind: people[kind] for p in placements for kind in _kinds(p)}
        self.people_usd = sum(self.people_usd_by_kind.values())
        self.hardware_usd = sum(pool.usd for pool in self.pools)
        self.token_usd = sum(p.step.calls_per_month * p.token_usd_per_call for p in placements)
        self.usd = self.hardware_usd + self.people_usd + self.token_usd

        # The same steps, all on the API.
        self.api_people_usd = people["api"]
        self.api_token_usd = sum(
            p.step.calls_per_month * p.step.api.usd_per_call for p in placements
        )
        self.api_usd = self.api_token_usd + self.api_people_usd

    @property
    def lifetime_months(self) -> float:
        bought = (pool.hardware for pool in self.pools if pool.hardware.purchase_usd)
        return min((hardware.lifetime_years * 12 for hardware in bought), default=0)

    def payback_month(self, *, with_people: bool = True) -> int | None:
        """When savings have covered the purchase. None if there is none, or they never do.

        The write-off is left out of the savings, since it would count the purchase twice.
        """
        running_usd = sum(p.instances * p.hardware.running_usd_per_month for p in self.pools)
        saved_usd = self.api_token_usd - self.token_usd - running_usd
        if with_people:
            saved_usd -= self.people_usd - self.api_people_usd
        if not self.purchase_usd or round(saved_usd, 9) <= 0:
            return None
        return max(ceil(self.purchase_usd / saved_usd), 1)

    def share_usd(self, placement: Placement) -> float:
        """Its tokens, and its part of hardware and people by the work that it brings."""
        usd = placement.step.calls_per_month * placement.token_usd_per_call
        for pool in self.pools:
            usd += pool.usd * _part(placement, pool.placements)
        for kind, people_usd in self.people_usd_by_kind.items():
            usd += people_usd * _part(placement, [p for p in self.placements if kind in _kinds(p)])
        return usd


def _kinds(placement: Placement) -> tuple[Kind, ...]:
    offer = placement.offer
    return (offer.kind, "api") if offer.rejected_share else (offer.kind,)


def _part(placement: Placement, among: Sequence[Placement]) -> float:
    if placement not in among:
        return 0
    busy = sum(each.busy_instances for each in among)
    is_by_work = busy and all(each.offer.hardware for each in among)
    return placement.busy_instances / busy if is_by_work else 1 / len(among)


@dataclass(frozen=True)
class BreakEven:
    calls_per_month: int
    instances: int
    for_good_calls_per_month: int
    """Each further instance can make the API cheaper again for a while, but not from here on."""


def break_even(alone: Bill) -> BreakEven | None:
    """For steps on one pool, with the peak growing in step with the volume. None is never."""
    [pool] = alone.pools
    if alone.calls:
        saved_usd_per_call = (alone.api_token_usd - alone.token_usd) / alone.calls
        instances_per_call = pool.needed / alone.calls
    else:
        # No traffic has no shape, so it is taken to be even.
        first = pool.placements[0]
        saved_usd_per_call = first.step.api.usd_per_call - first.token_usd_per_call
        instances_per_call = first.instance_s_per_call / SECONDS_PER_MONTH
    fixed_usd = alone.people_usd - alone.api_people_usd
    instance_usd = pool.hardware.usd_per_month
    gain_usd_per_call = saved_usd_per_call - instance_usd * instances_per_call
    if gain_usd_per_call <= 1e-15:
        return None

    def instances_to_cover(usd: float) -> int:
        return max(ceil(usd * instances_per_call / gain_usd_per_call), 1)

    def calls_to_pay_for(instances: int) -> int:
        return max(ceil((fixed_usd + instances * instance_usd) / saved_usd_per_call), 0)

    instances = instances_to_cover(fixed_usd)
    for_good = instances_to_cover(fixed_usd + instance_usd)
    return BreakEven(calls_to_pay_for(instances), instances, calls_to_pay_for(for_good))
