"""A candidate policy's figures over a history, beside what really happened."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tierline_policies.replay import notes
from tierline_policies.replay.consequences import mean_of_the_top
from tierline_policies.replay.curve import Floats, audit_of
from tierline_policies.replay.effects import Effects, Replayed, Tasks
from tierline_policies.replay.floors import Settings, settle_floors
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import History, PastStep, StepKey
from tierline_policies.replay.plans import Cell, Plan, Planner
from tierline_policies.replay.resampling import Figure, Resampling, figure, ratio
from tierline_policies.replay.walk import as_it_was, follow
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.quality import NEVER

Comparison = dict[str, Figure]
"""`today`, `candidate` and `difference`."""

FEW_TASKS = 100


def replay(
    history: History,
    policy: Policy,
    *,
    seed: int = 0,
    rework_usd: float | None = None,
    thresholds: Mapping[Cell, float] | None = None,
) -> dict[str, Any]:
    """`rework_usd` is the price of a wrong answer, and `thresholds` are for floors.

    Either is taken from the history unless given. The history has at least one task.
    """
    planner, guesses = Planner(policy), Guesses(history)
    settings = settle_floors(history, planner, guesses, thresholds or {})
    tasks = [
        [_replay_step(step, planner.plan(step), settings, guesses) for step in task.steps]
        for task in history.tasks
    ]
    resampling = Resampling(len(tasks), seed)
    effects = Effects(history, tasks, resampling, rework_usd)
    figures = _money_and_rework(history, tasks, effects, resampling)
    figures |= _latency(history, tasks, effects, resampling)
    return {
        "version": policy.version,
        "tasks": len(tasks),
        "selected_tasks": history.whole.tasks if history.whole else len(tasks),
        "steps": sum(map(len, tasks)),
        "seed": seed,
        "figures": figures,
        "tier_mix": _tier_mix(tasks, resampling),
        "floors": list(settings.values()),
        "estimates": notes.estimates(effects),
        "gaps": notes.gaps(effects),
        "notes": [*history.notes, *_cautions(history, planner, effects, rework_usd)],
    }


def _replay_step(step: PastStep, plan: Plan, settings: Settings, guesses: Guesses) -> Replayed:
    setting = settings.get((plan.decision.rule or 0, step.key))
    if setting is None or plan.rule is None:
        return Replayed(step, follow(step, plan, guesses), plan.compare)
    if not plan.has_the_floor_of(step):
        walk = follow(step, replace(plan, threshold=setting["threshold"] or NEVER), guesses)
    elif step.rule and step.rule.floor == plan.rule.floor:
        return Replayed(step, as_it_was(step, with_audits=True), plan.compare)
    else:
        walk = as_it_was(step, with_audits=False)
    cheap, strong = plan.rule.route
    share = setting["audit_share"] * (cheap in walk.last_tiers)
    return Replayed(step, walk, plan.compare, share, audit_of(step, strong, guesses))


def _money_and_rework(
    history: History, tasks: Tasks, effects: Effects, resampling: Resampling
) -> dict[str, Comparison]:
    table = np.array(
        [
            (
                1,
                task.cost_usd,
                task.outcome == "resolved",
                task.latency_ms is not None,
                task.is_reworked,
                sum(each.audit_share * each.audit.usd - each.step.charged_usd for each in steps),
                sum(each.walk.low_usd for each in steps),
            )
            for task, steps in zip(history.tasks, tasks, strict=True)
        ]
    )
    count, usd, resolved, finished, reworked, added_usd, _ = totals = resampling.total(table)
    today = np.array([[usd] * 2, [resolved] * 2, [reworked] * 2])
    candidate = today + np.array([added_usd + effects.usd, effects.resolved, effects.reworked])
    most = np.array([np.full_like(count, np.inf), count, finished])
    candidate = np.clip(candidate, 0, most[:, None])
    if history.whole:
        # The sample gives the change, and the whole history the level that it starts from.
        sampled = totals[:5, 0] / count[0]
        exact = np.array(history.whole) / history.whole.tasks
        scale = np.divide(exact, sampled, out=np.ones(5), where=sampled > 0)
        today, candidate = (side * scale[[1, 2, 4], None, None] for side in (today, candidate))
        finished = finished * scale[3]

    def ratios(side: Floats, unseen: Floats, dearest_usd: float) -> list[Floats]:
        """The unseen task is free and resolved at one end; at the other, dear and in vain."""
        cost = side[0] + np.array([0 * unseen, dearest_usd * unseen])
        # It must not pass for an outcome where there is none.
        most_resolved = side[1, 1] + unseen * (side[1, 1] > 0)
        return [
            ratio(cost, np.array([most_resolved, side[1, 0]])),
            ratio(cost, count + unseen),
            ratio(side[2] + np.array([0 * unseen, unseen]), (finished + unseen) * (finished > 0)),
        ]

    unseen = resampling.unseen()
    dearest_usd = table[:, 1].max(), (table[:, 1] + table[:, 5] + table[:, 6]).max()
    return {
        name: _compare(*sides)
        for name, *sides in zip(
            ("cost_per_resolved_usd", "cost_per_task_usd", "rework_rate"),
            ratios(today, unseen, dearest_usd[0]),
            ratios(candidate, unseen, dearest_usd[1]),
            ratios(today, 0 * unseen, 0),
            ratios(candidate, 0 * unseen, 0),
            strict=True,
        )
    }


def _latency(
    history: History, tasks: Tasks, effects: Effects, resampling: Resampling
) -> dict[str, Comparison]:
    today_ms = np.array([task.latency_ms for task in history.tasks], dtype=float)
    today, low, high = (
        resampling.percentiles(ms, (0.5, 0.95))
        for ms in (today_ms, *_latencies_ms(history, tasks, effects, resampling.random))
    )
    return {
        name: _compare(np.array([today[i]] * 2), np.array([low[i], high[i]]))
        for i, name in enumerate(("latency_p50_ms", "latency_p95_ms"))
    }


def _latencies_ms(
    history: History, tasks: Tasks, effects: Effects, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Lower and upper bounds; NaN for a task that has not finished."""
    rows = []
    later: dict[StepKey, list[float]] = defaultdict(list)
    for task, steps in zip(history.tasks, tasks, strict=True):
        low_ms = high_ms = task.latency_ms if task.latency_ms is not None else np.nan
        after_low_ms = after_high_ms = 0.0
        slower_ms: dict[str, float] = defaultdict(float)
        change = None
        for each in reversed(steps):
            step = each.step
            is_audited = each.audit_share and random.random() < each.audit_share
            audit_ms = each.audit.ms if is_audited else 0
            if effects.takes_audits(each):
                audits = effects.audits[each.kind]
                each = audits[random.integers(len(audits))]
            later[step.key].append(after_high_ms)
            if not each.is_same:
                change = step.key, after_low_ms, after_high_ms
            walk, was_ms = each.walk, step.spent(with_audits=True).ms
            # The task waits for an audit.
            was_ms -= audit_ms
            if step.branch:
                # Another branch may hide a gain or a loss, or become the slowest.
                low_ms += min(walk.low_ms - was_ms, 0) * step.is_critical
                slower_ms[step.branch] += walk.high_ms - was_ms
            else:
                low_ms += walk.low_ms - was_ms
                high_ms += walk.high_ms - was_ms
            after_low_ms += walk.low_ms * step.is_critical
            after_high_ms += walk.high_ms * step.is_critical
        rows.append((low_ms, high_ms + max([0, *slower_ms.values()]), change))

    slowest_ms = {key: mean_of_the_top(ms) for key, ms in later.items()}
    low = [ms - (change[1] if change else 0) for ms, _, change in rows]
    high = [ms + (max(slowest_ms[c[0]] - c[2], 0) if c else 0) for _, ms, c in rows]
    return np.maximum(low, 0), np.maximum(high, 0)


def _tier_mix(tasks: Tasks, resampling: Resampling) -> dict[str, Comparison]:
    """The share of steps that end on each tier."""
    tables: dict[str, Floats] = defaultdict(lambda: np.zeros((len(tasks), 3)))
    for number, steps in enumerate(tasks):
        for each in steps:
            if each.step.last_tier:
                tables[each.step.last_tier][number, 0] += 1
            for tier in each.walk.last_tiers:
                tables[tier][number, 1] += len(each.walk.last_tiers) == 1
                tables[tier][number, 2] += 1
    all_steps = resampling.total(np.array([len(steps) for steps in tasks], dtype=float))
    shares = {tier: ratio(resampling.total(tables[tier]), all_steps) for tier in sorted(tables)}
    return {tier: _compare(share[[0, 0]], share[1:]) for tier, share in shares.items()}


def _compare(today: Floats, candidate: Floats, *plain: Floats) -> Comparison:
    """Each has a lower and an upper bound. `plain` are the same two, with no unseen task."""
    before, after = plain or (today, candidate)
    with np.errstate(invalid="ignore"):
        difference = after - before
    return {
        "today": figure(today[0], today[1]),
        "candidate": figure(candidate[0], candidate[1]),
        "difference": figure(difference[0], difference[1], size=float(after[1, 0])),
    }


def _cautions(
    history: History, planner: Planner, effects: Effects, rework_usd: float | None
) -> list[str]:
    tasks, cautions = history.tasks, []
    if len(tasks) < FEW_TASKS:
        cautions.append(f"With under {FEW_TASKS} tasks, the intervals may be too narrow.")
    if pending := sum(task.outcome == "pending" for task in tasks):
        cautions.append(
            f"Tasks with no outcome yet: {pending:,}. As in reports, they add only cost."
        )
    if uncertified := sum(
        not (step.decision.certificate or planner.plan(step).has_the_floor_of(step))
        for step in history.steps()
        if step.rule and step.rule.floor
    ):
        cautions.append(
            f"{uncertified:,} of today's steps had a floor that was not yet certified, and paid "
            "both tiers. That flatters the candidate, which may cost more than the floor does once "
            "it serves; give --since a day after the one on which it was certified."
        )
    may_add_rework = effects.reworked[1, 0] > 0
    if may_add_rework and rework_usd is None and not any(task.rework_usd for task in tasks):
        cautions.append("History puts no price on rework, so it is free here; give --rework-usd.")
    charged_usd = sum(step.charged_usd for step in history.steps())
    repriced_usd = sum(step.spent(with_audits=True).usd for step in history.steps())
    if abs(repriced_usd - charged_usd) > 0.001 * charged_usd:
        cautions.append(
            f"Prices have changed. Today's column is as charged: ${charged_usd:,.4g} for model "
            f"calls that would now cost ${repriced_usd:,.4g}. The difference includes that."
        )
    return cautions
