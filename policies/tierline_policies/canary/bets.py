"""Confidence sequences for a randomised comparison: bounds that hold over all looks at once.

A task goes to the canary (a = 1) with a known chance p, and gives a value y. For any centre m that
earlier tasks set, x = (a - p)(y - m) has the mean p(1 - p)d, where d is the canary's effect on y.
For a stake s that cannot lose everything, the product of (1 + sx) / exp(s E[x]) is then a
supermartingale, and by Ville's inequality ever reaches 1 / risk with a chance of at most `risk`.
Only the draw is assumed to be random, so traffic may drift and the share may change.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

Floats: TypeAlias = NDArray[np.float64]

# Parts of the largest safe stake. Bold ones show a large effect soon, and timid ones a small one.
_BOLDNESS = (0.9, 0.6, 0.35, 0.18, 0.08, 0.035, 0.015, 0.005, 0.001)
_BOLDNESS_COLUMN = np.array(_BOLDNESS)[:, None]


class Bets(BaseModel):
    """Evidence that a mean is high, as one bettor for each boldness."""

    log_wealth: list[float] = [0.0] * len(_BOLDNESS)
    staked: float = 0

    def add(
        self, gain: Floats, worst_loss: Floats, weight: Floats, centre: Floats | float = 0
    ) -> None:
        """Each gain is at least -worst_loss, and its mean is weight * (the mean - centre)."""
        stake = 1 / worst_loss
        won = np.log1p(_BOLDNESS_COLUMN * (stake * gain)).sum(axis=1)
        won += _BOLDNESS_COLUMN[:, 0] * (stake * weight * centre).sum()
        self.log_wealth = (won + self.log_wealth).tolist()
        self.staked += float((stake * weight).sum())

    def lowest_mean(self, risk: float) -> float:
        """The mean against which the bettors' average wealth has just reached 1 / risk."""
        if not self.staked:
            return -math.inf
        goal = math.log(len(_BOLDNESS) / risk)
        lines = [
            (wealth - goal, boldness * self.staked)
            for wealth, boldness in zip(self.log_wealth, _BOLDNESS, strict=True)
        ]
        mean = max(height / slope for height, slope in lines)
        # Newton's steps rise to the root and never pass it, so stopping early is safe.
        for _ in range(2):
            total = fall = 0.0
            for height, slope in lines:
                part = math.exp(height - slope * mean)
                total, fall = total + part, fall + part * slope
            mean += math.log(total) * total / fall
        return mean


class Bounds(BaseModel):
    above: Bets = Field(default_factory=Bets)
    below: Bets = Field(default_factory=Bets)

    def low(self, risk: float) -> float:
        return self.above.lowest_mean(risk)

    def high(self, risk: float) -> float:
        return -self.below.lowest_mean(risk)


class Series(BaseModel):
    """One value of each task, from 0 to a top that is known before the task's arm is."""

    difference: Bounds = Field(default_factory=Bounds)
    """The canary's mean less the baseline's."""
    baseline: Bounds | None = None
    """The baseline's own mean, where a ratio needs it."""
    baseline_tasks: int = 0
    baseline_sum: float = 0

    def add(self, is_canary: Floats, share: Floats, value: Floats, top: Floats) -> None:
        in_baseline = 1 - is_canary
        tasks_before = self.baseline_tasks + sums_before(in_baseline)
        sum_before = self.baseline_sum + sums_before(in_baseline * value)
        # The baseline's mean so far, drawn a little to the middle so that no stake is endless.
        centre = np.minimum((sum_before + top / 2) / (tasks_before + 1), 0.999 * top)
        room, rest = top - centre, 1 - share

        gain, weight = (is_canary - share) * (value - centre), share * rest
        self.difference.above.add(gain, np.maximum(rest * centre, share * room), weight)
        self.difference.below.add(-gain, np.maximum(rest * room, share * centre), weight)
        if self.baseline is not None:
            gain = in_baseline * (value - centre)
            self.baseline.above.add(gain, np.maximum(centre, top / 10), rest, centre)
            self.baseline.below.add(-gain, np.maximum(room, top / 10), rest, -centre)
        self.baseline_tasks += int(in_baseline.sum())
        self.baseline_sum += float(in_baseline @ value)


def sums_before(values: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values)[:-1]])
