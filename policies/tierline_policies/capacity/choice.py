"""The cheapest way found to serve all steps, with shared hardware and people counted once."""

from collections.abc import Sequence

from tierline_policies.capacity.costs import Bill
from tierline_policies.capacity.model import Shared, Step
from tierline_policies.capacity.sizing import Placement

# Less than this is no reason to move a step.
_LEAST_SAVING_USD = 1e-6


def choose(steps: Sequence[Step], shared: Shared, *, trust_unknown: bool = False) -> Bill:
    """A step that no option fits is costed where it is, on a placement that is ruled out.

    Hardware that no step could pay for alone may pay for several. So the search starts from
    everything on each option in turn, and moves one step at a time for as long as that saves.
    """
    choices = [_candidates(step, trust_unknown) for step in steps]
    names = dict.fromkeys(placement.offer.name for own in choices for placement in own)
    starts = [[own[0] for own in choices]]
    for name in names:
        start = [next((p for p in own if p.offer.name == name), own[0]) for own in choices]
        starts += [] if start in starts else [start]
    best, *others = (_improved(Bill(start, shared), choices, shared) for start in starts)
    for other in others:
        best = other if other.usd < best.usd - _LEAST_SAVING_USD else best
    return best


def _candidates(step: Step, trust_unknown: bool) -> list[Placement]:
    """Today's comes first, so that it wins a tie."""
    placements = [Placement(step, offer) for offer in step.offers]
    placements.sort(key=lambda placement: placement.offer.name != step.today)
    fitting = [p for p in placements if not p.ruled_out and (trust_unknown or p.is_trusted)]
    return fitting or placements[:1]


def _improved(best: Bill, choices: Sequence[Sequence[Placement]], shared: Shared) -> Bill:
    has_moved = True
    while has_moved:
        has_moved = False
        for index, own in enumerate(choices):
            for placement in own:
                if placement is best.placements[index]:
                    continue
                moved = [*best.placements[:index], placement, *best.placements[index + 1 :]]
                if (tried := Bill(moved, shared)).usd < best.usd - _LEAST_SAVING_USD:
                    best, has_moved = tried, True
    return best
