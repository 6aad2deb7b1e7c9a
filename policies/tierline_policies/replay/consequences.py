"""What history shows to follow from a step's answer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tierline_policies.replay.curve import Floats
from tierline_policies.replay.history import History, StepKey, agree
from tierline_policies.replay.resampling import Resampling

FEWEST_OF_EACH = 10


class Harm(NamedTuple):
    """What one wrong answer adds to its task, against a right one: a lower and upper end."""

    rework_usd: Floats
    resolved: Floats
    reworked: Floats


def harm_of_wrong_answers(
    history: History, compares: Mapping[StepKey, str | None], resampling: Resampling
) -> dict[StepKey, Harm]:
    """For each step with enough right and wrong answers among its unbiased labels."""
    rows: dict[tuple[StepKey, bool | None], list[tuple[float, ...]]] = defaultdict(list)
    for number, task in enumerate(history.tasks):
        for step in task.steps:
            if step.label is not None and step.served:
                is_right = agree(step.served.answer, step.label, compares.get(step.key))
                rows[step.key, is_right].append(
                    (number, 1, task.rework_usd, task.outcome == "resolved", task.is_reworked)
                )
    harms = {}
    for key in sorted({key for key, _ in rows}):
        if min(len(rows[key, True]), len(rows[key, False])) >= FEWEST_OF_EACH:
            dearest_usd = max(row[2] for side in (True, False) for row in rows[key, side])
            right, wrong = (_means(rows[key, s], dearest_usd, resampling) for s in (True, False))
            harms[key] = Harm(*(wrong - right[:, ::-1]))
    return harms


def _means(rows: Sequence[Sequence[float]], dearest_usd: float, resampling: Resampling) -> Floats:
    totals, unseen = resampling.total_of(rows), resampling.unseen()
    extremes = np.array([[0, dearest_usd], [0, 1], [0, 1]])[..., None]
    means: Floats = (totals[1:, None] + extremes * unseen) / (totals[0] + unseen)
    return means


def rework_usd_by_workflow(history: History) -> dict[str, float]:
    """The mean for a task that was reworked."""
    amounts = defaultdict(list)
    for task in history.tasks:
        if task.is_reworked and task.steps:
            amounts[task.steps[0].key.workflow].append(task.rework_usd)
    return {workflow: float(np.mean(usd)) for workflow, usd in amounts.items()}


def mean_of_the_top(values: Sequence[float]) -> float:
    """Of the highest twentieth."""
    return float(np.sort(values)[-max(len(values) // 20, 1) :].mean())
