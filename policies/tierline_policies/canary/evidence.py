"""What a canary's tasks come to, in a size that does not grow with their number.

Each task is read twice, at the same two ages in both arms, and no reading is ever revised. So late
news favours neither arm, and the readings form the one sequence that the bets need.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel

from tierline_policies.canary.bets import Bounds, Floats, Series, sums_before

Age = Literal["deadline", "wait"]
Readings = Mapping[str, Floats]
"""A column for each of COLUMNS, with a row for each task in the order of reading."""
COLUMNS = (
    *("is_canary", "share", "failed", "stuck", "resolved", "unresolved", "reworked"),
    *("working_ms", "cost_usd", "unpriced"),
)

# Less than this is jitter, which no one would roll a policy back for.
FASTEST_MS = 50.0
# No test can bound the mean of an unbounded cost, so a task counts for at most so many means.
MOST_MEAN_COSTS = 10
_TASKS_TO_LEARN_COSTS = 20
_IN_A_RATIO = ("capped_usd", "resolved")


class Arms(BaseModel):
    baseline: float = 0
    canary: float = 0

    def add(self, is_canary: Floats, value: Floats) -> None:
        self.baseline += float((1 - is_canary) @ value)
        self.canary += float(is_canary @ value)

    @property
    def both(self) -> float:
        return self.baseline + self.canary


class Tally(BaseModel):
    """The readings at one age."""

    sums: dict[str, Arms] = {}
    series: dict[str, Series] = {}

    def sum(self, name: str) -> Arms:
        return self.sums.get(name) or Arms()

    def count(self, name: str, readings: Readings, value: Floats) -> None:
        self.sums.setdefault(name, Arms()).add(readings["is_canary"], value)

    def bet(self, name: str, readings: Readings, value: Floats, top: Floats | float = 1) -> None:
        self.count(name, readings, value)
        if name not in self.series:
            self.series[name] = Series(baseline=Bounds() if name in _IN_A_RATIO else None)
        tops = top * np.ones_like(value)
        self.series[name].add(readings["is_canary"], readings["share"], value, tops)


class Evidence(BaseModel):
    deadline: Tally = Tally()
    wait: Tally = Tally()

    def add(self, age: Age, readings: Readings, deadline_ms: float) -> None:
        if not len(readings["share"]):
            return
        tally: Tally = getattr(self, age)
        tally.bet("failed", readings, np.maximum(readings["failed"], readings["stuck"]))
        if age == "deadline":
            # Or else the slower arm would look better, for having had no time to go wrong.
            tally.bet("unresolved", readings, np.maximum(readings["unresolved"], readings["stuck"]))
            slowest_ms = max(deadline_ms, 2 * FASTEST_MS)
            log_time = np.log(np.clip(readings["working_ms"], FASTEST_MS, slowest_ms) / FASTEST_MS)
            tally.bet("log_time", readings, log_time, float(np.log(slowest_ms / FASTEST_MS)))
        else:
            for name in ("resolved", "unresolved", "reworked"):
                tally.bet(name, readings, readings[name])
        _add_costs(tally, readings)
        tally.count("tasks", readings, np.ones_like(readings["share"]))


def _add_costs(tally: Tally, readings: Readings) -> None:
    cost_usd = np.maximum(readings["cost_usd"], 0)
    tasks_before = tally.sum("tasks").both + np.arange(len(cost_usd))
    usd_before = tally.sum("cost_usd").both + sums_before(cost_usd)
    top_usd = MOST_MEAN_COSTS * usd_before / np.maximum(tasks_before, 1)
    usable = (tasks_before >= _TASKS_TO_LEARN_COSTS) & (top_usd > 0)
    if usable.any():
        tested = {name: column[usable] for name, column in readings.items()}
        tally.bet("capped_usd", tested, np.minimum(cost_usd, top_usd)[usable], top_usd[usable])
    tally.count("cost_usd", readings, cost_usd)
    tally.count("over_cap", readings, 1.0 * (usable & (cost_usd > top_usd)))
    tally.count("unpriced", readings, readings["unpriced"])
