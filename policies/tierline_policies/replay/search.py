"""Finds the cheapest rule for each step, within a floor and a latency budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tierline_policies.lint.analysis import analyse
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.replay.choices import Choice, Menu
from tierline_policies.replay.consequences import harm_of_wrong_answers, rework_usd_by_workflow
from tierline_policies.replay.curve import Floats
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import History
from tierline_policies.replay.notes import as_written
from tierline_policies.replay.plans import Cell, Planner
from tierline_policies.replay.resampling import Resampling
from tierline_policies.routing.policy import Policy, Rule
from tierline_policies.routing.quality import NEVER, Floor

# As shares of what the step's calls cost today.
_WORTH_A_CHANGE = 0.02
_WORTH_A_FLOOR = 0.05
_MOST_STEP_NAMES = 50


@dataclass(frozen=True)
class Goal:
    floor: Floor
    strong: str
    """The tier that routes escalate to, and that loss and agreement are measured against."""
    p95_ms: float | None = None
    rework_usd: float | None = None
    """The price of a wrong answer; from history unless given."""
    step: str | None = None
    """Tunes only steps of this name."""


@dataclass
class Options:
    cell: Cell
    menu: Menu
    todays: Choice
    all: list[Choice]
    rework_usd: float
    lost_resolutions: float
    """Both are for each wrong answer."""
    usd_per_resolved: float

    def rank(self, choice: Choice) -> float:
        """Dollars for each step. A lost resolution costs as much as it takes to resolve a task."""
        price_usd = self.rework_usd + self.lost_resolutions * self.usd_per_resolved
        rule = choice.rule
        is_watched = rule.floor or rule.route == [self.menu.strong]
        extra = 0 if choice.is_todays else _WORTH_A_CHANGE + _WORTH_A_FLOOR * (not is_watched)
        return choice.calls_usd + choice.wrong_share * price_usd + extra * self.todays.calls_usd

    @cached_property
    def allowed(self) -> list[Choice]:
        """Those that meet the floor, cheapest first."""
        level, own = self.menu.floor.level, self.todays.rule.floor
        meeting = [choice for choice in self.all if choice.quality.mean >= level]
        if own and own.measure == self.menu.floor.measure and own.level < level:
            # However well it does now, a lower floor is free to sink to its own level.
            meeting = [choice for choice in meeting if not choice.is_todays] or meeting
        sure = [choice for choice in meeting if choice.is_todays or choice.sure_quality >= level]
        best = sorted(meeting, key=lambda choice: -choice.quality.mean)[:1]
        return sorted(sure or best, key=self.rank)


class Search:
    def __init__(self, history: History, policy: Policy, goal: Goal, around: Surroundings) -> None:
        self._history, self._policy, self._goal, self._around = history, policy, goal, around
        guesses, cells = Guesses(history), Planner(policy).cells(history)
        compares = {key: policy.rules[number - 1].compare for number, key in cells}
        self._harms = harm_of_wrong_answers(history, compares, Resampling(len(history.tasks), 0))
        self._usd = sum(task.cost_usd for task in history.tasks)
        self._resolved = sum(task.outcome == "resolved" for task in history.tasks)
        self._todays_ms: Floats = np.array([task.latency_ms for task in history.tasks], float)
        self.options: list[Options] = []
        self.left_alone: list[Cell] = []
        wanted = [cell for cell in cells if goal.step in (None, cell[1].step)]
        busiest = sorted(wanted, key=lambda cell: -len(cells[cell]))[:_MOST_STEP_NAMES]
        for cell in wanted:
            steps_per_day = history.tasks_per_day * len(cells[cell]) / len(history.tasks)
            rule = policy.rules[cell[0] - 1]
            menu = Menu(policy, rule, cells[cell], steps_per_day, goal.floor, goal.strong, guesses)
            if cell in busiest and (todays := menu.todays()):
                self.options.append(self._options(cell, menu, todays))
            else:
                self.left_alone.append(cell)

    def choose(self) -> tuple[list[Choice], float | None]:
        """One for each of `options`, all of which allow some, and the tasks' p95 with them.

        Starts from the cheapest, and buys speed where it costs least. If the budget is out of
        reach, these are the quickest found.
        """
        chosen = [options.allowed[0] for options in self.options]
        if np.isnan(self._todays_ms).all():
            return chosen, None
        total_ms = self._todays_ms + sum(map(self._added_ms, self.options, chosen))

        def swap(index: int, choice: Choice) -> Floats:
            options, old = self.options[index], chosen[index]
            return total_ms + self._added_ms(options, choice) - self._added_ms(options, old)

        while (excess := self._excess(total_ms)) > 0:
            moves = []
            for i, options in enumerate(self.options):
                for k, choice in enumerate(options.allowed):
                    if (gain := excess - self._excess(swap(i, choice))) > 1e-6:
                        dearer_usd = options.rank(choice) - options.rank(chosen[i])
                        moves.append((dearer_usd * len(options.menu.steps) / gain, i, k))
            if not moves:
                return chosen, _p95(total_ms)
            _, i, k = min(moves)
            total_ms = swap(i, self.options[i].allowed[k])
            chosen[i] = self.options[i].allowed[k]
        # A late move may have made an early one needless.
        for i, options in enumerate(self.options):
            fitting = (choice for choice in options.allowed if not self._excess(swap(i, choice)))
            choice = next(fitting, chosen[i])
            total_ms = swap(i, choice)
            chosen[i] = choice
        return chosen, _p95(total_ms)

    def point(self, options: Options, choice: Choice) -> dict[str, Any]:
        """Cost per resolved task is with only this step changed."""
        steps, todays, measure = len(options.menu.steps), options.todays, self._goal.floor.measure
        # The totals are of what really ran, which may be far from today's rule once certified.
        was_wrong = options.menu.recorded_wrong_share
        was_wrong = todays.wrong_share if was_wrong is None else was_wrong
        more_wrong = steps * (choice.wrong_share - was_wrong)
        usd = self._usd + steps * (choice.calls_usd - options.menu.recorded_usd)
        usd += more_wrong * options.rework_usd
        resolved = self._resolved - more_wrong * options.lost_resolutions
        at = choice.threshold or NEVER
        return {
            "route": choice.rule.route,
            "threshold": None if at == NEVER else at,
            "has_floor": choice.rule.floor is not None,
            "cheap_share": choice.curve.cheap_share(at),
            "quality": as_written(measure, choice.quality.mean),
            "unknown_share": choice.quality.unknown_share,
            "calls_usd_per_step": choice.calls_usd,
            "cost_per_resolved_usd": usd / resolved if resolved > 0 else None,
            "step_p95_ms": _p95(choice.ms),
            "meets_floor": choice.quality.mean >= self._goal.floor.level,
            "is_todays": choice.is_todays,
        }

    def _options(self, cell: Cell, menu: Menu, todays: Choice) -> Options:
        key, rework_usd = cell[1], self._goal.rework_usd
        harm = self._harms.get(key)
        if rework_usd is None and harm:
            rework_usd = max(float(harm.rework_usd[0, 0]), 0)
        elif rework_usd is None:
            rework_usd = rework_usd_by_workflow(self._history).get(key.workflow, 0)
        is_sound: dict[tuple[Any, ...], bool] = {}
        choices = [todays]
        for choice in menu.others():
            if (shape := (*choice.rule.route, not choice.rule.floor)) not in is_sound:
                policy = rewritten(self._policy, {cell: choice.rule}, self._around)
                is_sound[shape] = not analyse(policy, self._around)
            is_todays = (choice.rule, choice.threshold) == (todays.rule, todays.threshold)
            if is_sound[shape] and not is_todays:
                choices.append(choice)
        lost = max(-float(harm.resolved[0, 0]), 0) if harm else 0
        usd_per_resolved = self._usd / self._resolved if self._resolved else 0
        return Options(cell, menu, todays, choices, rework_usd, lost, usd_per_resolved)

    @cached_property
    def _places(self) -> dict[Cell, tuple[Any, Floats, Any]]:
        """For each of a cell's steps: its task, its time, and whether the task waited for it."""
        task_of = {id(s): n for n, task in enumerate(self._history.tasks) for s in task.steps}
        return {
            options.cell: (
                np.array([task_of[id(step)] for step in options.menu.steps]),
                np.array([step.spent(with_audits=True).ms for step in options.menu.steps]),
                np.array([step.is_critical or not step.branch for step in options.menu.steps]),
            )
            for options in self.options
        }

    def _added_ms(self, options: Options, choice: Choice) -> Floats:
        tasks, was_ms, is_critical = self._places[options.cell]
        added = np.bincount(tasks, (choice.ms - was_ms) * is_critical, len(self._todays_ms))
        return added.astype(float)

    def _excess(self, total_ms: Floats) -> float:
        """Zero once the p95 is within budget. Unlike the p95, it falls with every step there."""
        if self._goal.p95_ms is None:
            return 0
        counted = total_ms[total_ms <= _p95(total_ms)]
        return float(np.maximum(counted - self._goal.p95_ms, 0).sum())


def rewritten(policy: Policy, changes: Mapping[Cell, Rule], around: Surroundings) -> Policy:
    """Gives steps rules of their own, and leaves the rest of the policy as it is."""
    rules = []
    for number, old in enumerate(policy.rules, start=1):
        for (its_number, key), rule in changes.items():
            if its_number == number:
                names = {"step": [key.step]}
                if len(around.workflows) > 1:
                    names["workflow"] = [key.workflow]
                update: dict[str, object] = {"when": rule.when.model_copy(update=names)}
                if not (rule.floor or rule.gate):
                    update["compare"] = None
                rules.append(rule.model_copy(update=update))
        rules.append(old)
    longer = policy.model_copy(update={"rules": rules})
    dead = {found.location[1] for found in analyse(longer, around) if found.kind == "never_matches"}
    alive = [rule.model_dump(mode="json", exclude_defaults=True) for rule in rules]
    alive = [rule for index, rule in enumerate(alive) if index not in dead]
    return Policy.model_validate(policy.body() | {"rules": alive})


def _p95(ms: Floats) -> float:
    return float(np.nanpercentile(ms, 95, method="inverted_cdf"))
