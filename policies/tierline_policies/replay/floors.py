"""The threshold at which each floor is replayed, and why."""

from collections.abc import Mapping
from typing import Any

from tierline_policies.replay.curve import FEWEST_RESULTS, Curve, Quality
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import History
from tierline_policies.replay.notes import as_written, evidence_for, in_words
from tierline_policies.replay.plans import Cell, Planner
from tierline_policies.routing.quality import NEVER, Floor

Settings = dict[Cell, dict[str, Any]]
"""As the report has them."""


def settle_floors(
    history: History, planner: Planner, guesses: Guesses, given: Mapping[Cell, float]
) -> Settings:
    settings: Settings = {}
    for (number, key), steps in planner.cells(history).items():
        rule = planner.plan(steps[0]).rule
        if not (rule and rule.floor):
            continue
        floor, curve = rule.floor, Curve(steps, planner, rule.route[-1], guesses)
        threshold = given.get((number, key)) or curve.cheapest_threshold(floor)
        quality, cheap_share = curve.quality(floor.measure, threshold), curve.cheap_share(threshold)
        steps_per_day = history.tasks_per_day * len(steps) / len(history.tasks)
        message = _on_threshold(floor, threshold, quality, cheap_share)
        as_they_ran = sum(planner.plan(step).has_the_floor_of(step) for step in steps)
        if as_they_ran == len(steps):
            message = "the floor is as it was, so its steps keep the certificates that they had"
        elif as_they_ran:
            kept = f"the steps that ran under this floor ({as_they_ran:,}) keep their certificates"
            message = f"{kept}. For the others, {message}"
        settings[number, key] = key._asdict() | {
            "rule": number,
            "measure": floor.measure,
            "level": abs(floor.level),
            "threshold": None if threshold == NEVER else threshold,
            "quality": quality and as_written(floor.measure, quality.mean),
            "cheap_share": cheap_share,
            "audit_share": curve.audit_share(threshold, floor.audit, steps_per_day),
            "steps_as_they_ran": as_they_ran,
            "message": message,
        }
    return settings


def _on_threshold(floor: Floor, threshold: float, quality: Quality | None, share: float) -> str:
    fate = "so the strong tier answers every step, after the cheap one"
    if quality is None:
        return f"the floor needs at least {FEWEST_RESULTS} {evidence_for(floor)}, {fate}"
    if threshold == NEVER:
        return f"no threshold is shown to meet {floor.measure} {abs(floor.level):g}, {fate}"
    return (
        f"the floor is replayed at a threshold of {threshold:g}, with audits charged: "
        f"{in_words(floor, quality)}, and the cheap tier serves {share:.1%}. It serves only once "
        "certified, which takes a margin above the floor; until then both tiers are paid"
    )
