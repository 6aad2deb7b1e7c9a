"""Chooses a policy on one half of a history, and reports on the other."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.replay.candidate import replay
from tierline_policies.replay.choices import Choice
from tierline_policies.replay.curve import FEWEST_RESULTS, Quality
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import History
from tierline_policies.replay.notes import as_written, evidence_for, in_words
from tierline_policies.replay.plans import Cell, Planner
from tierline_policies.replay.search import Goal, Options, Search, rewritten
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.quality import NEVER

Verdict = Literal[
    "changed", "already_best", "no_evidence", "floor_unmet", "too_slow", "unconfirmed"
]
_Z = 1.96


@dataclass(frozen=True)
class Tuning:
    verdict: Verdict
    message: str
    policy: Policy | None
    """Only when the verdict is `changed`."""
    steps: list[dict[str, Any]]
    """Each with its `curve`, from the half that chose."""
    held_out: dict[str, Any] | None
    """The chosen policy's replay on the other half."""
    notes: list[str]


def tune(
    history: History, policy: Policy, goal: Goal, around: Surroundings, *, seed: int = 0
) -> Tuning:
    """`policy` has no proved fault, and nor has the one that comes back."""
    order = np.random.default_rng(seed).permutation(len(history.tasks))
    choosing, reporting = (
        replace(history, tasks=[history.tasks[i] for i in half], whole=None, notes=())
        for half in (order[0::2], order[1::2])
    )
    search = Search(choosing, policy, goal, around)
    floor = f"{goal.floor.measure} {abs(goal.floor.level):g}"
    needs = f"about {2 * FEWEST_RESULTS} {evidence_for(goal.floor)}"
    notes = [*history.notes, *_on_steps(search, needs)]

    def ending(verdict: Verdict, message: str) -> Tuning:
        steps = [_step(search, options, None, None) for options in search.options]
        return Tuning(verdict, message, None, steps, None, notes)

    if not search.options:
        fix = "run more tasks" if goal.floor.min_agreement else "send them, or use --min-agreement"
        message = f"No step has the evidence for {floor}, which takes {needs}; {fix}."
        return ending("no_evidence", message)
    if unmet := [_on_unmet(options) for options in search.options if not options.allowed]:
        return ending("floor_unmet", f"Nothing meets {floor}: {'; '.join(unmet)}.")
    chosen, p95_ms = search.choose()
    if goal.p95_ms is not None and p95_ms is not None and p95_ms > goal.p95_ms + 1e-6:
        return ending(
            "too_slow",
            f"Nothing meets both {floor} and a p95 of {goal.p95_ms:,.0f} ms; "
            f"the quickest found takes {p95_ms:,.0f} ms. That includes tools and the wait for a "
            "runner, which no policy changes.",
        )

    pairs = list(zip(search.options, chosen, strict=True))
    changes = {o.cell: choice.rule for o, choice in pairs if choice.rule != o.todays.rule}
    tuned = rewritten(policy, changes, around) if changes else policy
    old_cells = Planner(policy).cells(reporting)
    guesses, planner = Guesses(reporting), Planner(tuned)
    steps, misses = [], []
    thresholds: dict[Cell, float] = {}
    for options, choice in pairs:
        quality, key, at = None, options.cell[1], choice.threshold or NEVER
        if held_out_steps := old_cells.get(options.cell):
            menu = replace(options.menu, steps=held_out_steps, guesses=guesses)
            quality = menu.curve(choice.rule).quality(goal.floor.measure, at)
            thresholds[planner.plan(held_out_steps[0]).decision.rule or 0, key] = at
        steps.append(_step(search, options, choice, quality))
        if not choice.is_todays and (own := choice.rule.floor) and own.level > goal.floor.level:
            notes.append(
                f"Step '{key.step}' gets a stricter floor than you gave, {own.measure} "
                f"{abs(own.level):g}, since that costs less with rework or keeps to the budget."
            )
        if options.cell in changes and any(s.decision.certificate for s in options.menu.steps):
            notes.append(
                f"Step '{key.step}' has served under a certificate, which a changed rule does not "
                "keep. A new floor pays both tiers until it earns its own."
            )
        if not (choice.is_todays or choice.rule.floor or choice.rule.route == [goal.strong]):
            notes.append(f"Step '{key.step}' gets no `floor`, so nothing will watch its quality.")
        if quality and quality.mean < goal.floor.level:
            found = f"'{key.step}' has {in_words(goal.floor, quality)} on the held-out half"
            if quality.mean + _Z * quality.error < goal.floor.level:
                misses.append(found)
            else:
                notes.append(f"Step {found}, which misses the floor by no more than chance may.")
    held_out = replay(
        reporting, tuned, seed=seed, rework_usd=goal.rework_usd, thresholds=thresholds
    )
    p95 = held_out["figures"]["latency_p95_ms"]["candidate"]
    if goal.p95_ms is not None and (p95["interval"][0] or 0) > goal.p95_ms:
        misses.append(f"the p95 is at least {p95['bounds'][0]:,.0f} ms on the held-out half")
    elif goal.p95_ms is not None and (p95["bounds"][1] or 0) > goal.p95_ms:
        notes.append(
            f"On the held-out half the p95 may be over budget: {p95['bounds'][1]:,.0f} ms."
        )
    if misses:
        message = f"The cheapest choice did not hold: {'; '.join(misses)}. Tune on more tasks."
        return Tuning("unconfirmed", message, None, steps, held_out, notes)
    if not changes:
        message = f"{policy.version} is already the cheapest found that meets {floor}."
        return Tuning("already_best", message, None, steps, held_out, notes)
    message = f"{tuned.version} is the cheapest found that meets {floor}."
    return Tuning("changed", message, tuned, steps, held_out, notes)


def _step(
    search: Search, options: Options, chosen: Choice | None, held_out: Quality | None
) -> dict[str, Any]:
    number, key = options.cell
    measure = options.menu.floor.measure
    curve = [search.point(options, c) | {"is_chosen": c is chosen} for c in options.all]
    return key._asdict() | {
        "rule": number,
        "steps": len(options.menu.steps),
        "measure": measure,
        "rework_usd_per_wrong_answer": options.rework_usd,
        "held_out_quality": held_out
        and {
            "value": as_written(measure, held_out.mean),
            "interval": sorted(
                as_written(measure, min(held_out.mean + z * held_out.error, 1)) for z in (-_Z, _Z)
            ),
        },
        "curve": sorted(curve, key=lambda point: point["calls_usd_per_step"]),
    }


def _on_steps(search: Search, needs: str) -> list[str]:
    notes = [
        f"Step '{key.step}' of {key.workflow} keeps rule {number}, and the floor is not shown for "
        f"it: that takes {needs}."
        for number, key in (search.left_alone if search.options else [])
    ]
    for options in search.options:
        name = options.cell[1].step
        if not options.rework_usd:
            notes.append(f"Rework after step '{name}' counts as free; give --rework-usd.")
        if not any(choice.threshold for choice in options.all):
            notes.append(
                f"No threshold was tried for step '{name}', since no cheaper tier's answers have "
                "scores; run it for a while with a `floor`."
            )
    return notes


def _on_unmet(options: Options) -> str:
    best = max(options.all, key=lambda choice: choice.quality.mean)
    share = best.quality.unknown_share
    unknown = f", counting as wrong the {share:.0%} that history has no answer for" if share else ""
    found = in_words(options.menu.floor, best.quality)
    return f"the best for step '{options.cell[1].step}' is {found}{unknown}"
