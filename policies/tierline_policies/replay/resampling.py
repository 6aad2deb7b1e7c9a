"""Resamples tasks by giving each a random weight (the Bayesian bootstrap).

A figure is an array: first its value with every weight at one, and then one for each draw.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tierline_policies.replay.curve import Floats

Figure = dict[str, Any]
"""`value` (None where there are only bounds), `bounds` and `interval`. An endless end is None."""

DRAWS = 500
# Bounds that are this close, as a share of their size, are shown as one value.
_AS_GOOD_AS_EQUAL = 0.002
# A difference below this share is what rounding leaves between a charge and its price.
_AS_GOOD_AS_NONE = 1e-7


class Resampling:
    def __init__(self, tasks: int, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._weights = self.random.standard_exponential((tasks, 1 + DRAWS))
        self._weights[:, 0] = 1

    def total(self, values: Floats) -> Floats:
        """`values` has a row for each task. The draws are the last axis of the result."""
        return values.T @ self._weights

    def total_of(self, rows: Sequence[Sequence[float]]) -> Floats:
        """Each row is a task's number and then its values. A task may have several."""
        table = np.array(rows)
        tasks, places = np.unique(table[:, 0].astype(int), return_inverse=True)
        by_task = np.zeros((len(tasks), table.shape[1] - 1))
        np.add.at(by_task, places, table[:, 1:])
        totals: Floats = by_task.T @ self._weights[tasks]
        return totals

    def unseen(self) -> Floats:
        """The weight of one more case, as extreme as can be, which the sample may have missed.

        Without it, a small or skewed sample gives an interval that is too narrow.
        """
        return np.concatenate([[0], self.random.standard_exponential(DRAWS)])

    def percentiles(self, values: Floats, shares: Sequence[float]) -> list[Floats]:
        """Tasks whose value is NaN are left out."""
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        if not len(order):
            return [np.full(1 + DRAWS, np.nan) for _ in shares]
        below = self._weights[order]
        np.cumsum(below, axis=0, out=below)
        return [values[order][(below < share * below[-1] - 1e-9).sum(axis=0)] for share in shares]


def ratio(part: Floats, whole: Floats) -> Floats:
    ratios = np.full(part.shape, np.inf)
    np.divide(part, whole, out=ratios, where=whole > 1e-9)
    return ratios


def figure(low: Floats, high: Floats, size: float | None = None) -> Figure:
    """`size` is that of the figures which a difference is between."""
    if size and math.isfinite(size):
        low, high = (np.where(abs(end) < _AS_GOOD_AS_NONE * size, 0, end) for end in (low, high))
    bounds = [_finite(low[0]), _finite(high[0])]
    ends = [np.sort(low[1:])[DRAWS // 40], np.sort(high[1:])[-1 - DRAWS // 40]]
    interval = [_finite(np.minimum(ends[0], low[0])), _finite(np.maximum(ends[1], high[0]))]
    value = None
    if bounds[0] is not None and bounds[1] is not None:
        is_tight = bounds[1] - bounds[0] <= _AS_GOOD_AS_EQUAL * abs(size or bounds[1]) + 1e-12
        value = (bounds[0] + bounds[1]) / 2 if is_tight else None
    return {"value": value, "bounds": bounds, "interval": interval}


def _finite(number: float) -> float | None:
    # Rounding also hides the noise of adding up floats.
    return round(float(number), 12) + 0.0 if math.isfinite(number) else None
