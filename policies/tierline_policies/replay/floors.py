"""The threshold at which each floor is replayed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tierline_policies.replay.curve import Curve, Quality
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import History, PastStep, StepKey
from tierline_policies.replay.plans import Planner
from tierline_policies.routing.quality import NEVER, Floor

Cell = tuple[int, StepKey]
"""A rule's number, and one of the steps that it takes."""


@dataclass(frozen=True)
class Setting:
    floor: Floor
    threshold: float
    quality: Quality | None
    cheap_share: float
    audit_share: float
    steps: int
    steps_as_they_ran: int
    """Under this very floor, so that the threshold here is not for them."""


def cells_of(history: History, planner: Planner) -> dict[Cell, list[PastStep]]:
    cells = defaultdict(list)
    for step in history.steps():
        if number := planner.plan(step).decision.rule:
            cells[number, step.key].append(step)
    return dict(sorted(cells.items()))


def cheapest_threshold(curve: Curve, floor: Floor) -> float:
    def is_met(threshold: float) -> bool:
        quality = curve.quality(floor.measure, threshold)
        return quality is not None and quality.mean >= floor.level

    return min(filter(is_met, curve.thresholds), key=curve.usd, default=NEVER)


def settle_floors(
    history: History, planner: Planner, guesses: Guesses, given: Mapping[Cell, float]
) -> dict[Cell, Setting]:
    settings: dict[Cell, Setting] = {}
    for cell, steps in cells_of(history, planner).items():
        plans = [planner.plan(step) for step in steps]
        if (rule := plans[0].rule) and (floor := rule.floor):
            curve = Curve(steps, plans, rule.route[-1], guesses)
            threshold = given.get(cell) or cheapest_threshold(curve, floor)
            steps_per_day = history.tasks_per_day * len(steps) / len(history.tasks)
            settings[cell] = Setting(
                floor,
                threshold,
                curve.quality(floor.measure, threshold),
                curve.cheap_share(threshold),
                curve.audit_share(threshold, floor.audit, steps_per_day),
                len(steps),
                sum(plan.has_the_floor_of(step) for step, plan in zip(steps, plans, strict=True)),
            )
    return settings
