"""95% intervals: how far a figure might move on another sample of the same kind of task."""

import math
from collections.abc import Mapping
from typing import Any

Z = 1.96
# With fewer, the interval spans orders of magnitude and says nothing.
FEWEST_TASKS = 5


def share_interval(part: int, whole: int) -> tuple[float, float]:
    """Wilson's."""
    middle = (part + Z**2 / 2) / (whole + Z**2)
    half = Z * math.sqrt(part * (whole - part) / whole + Z**2 / 4) / (whole + Z**2)
    return (middle - half if part else 0.0), (middle + half if part < whole else 1.0)


def unit_cost_factors(sums: Mapping[str, Any]) -> tuple[float, float] | None:
    """What to multiply cost per resolved task by for its two ends; None with too few tasks.

    It is mean cost over the share resolved. Each has its own interval, and the two are joined on
    a log scale with their correlation (the method of variance estimates recovery).
    """
    tasks, resolved = sums["tasks"], sums["resolved"]
    if tasks < FEWEST_TASKS or not resolved or sums["cost_usd"] <= 0:
        return None
    mean, share = float(sums["cost_usd"]) / tasks, resolved / tasks
    variance = max(float(sums["squared_cost"] - sums["cost_usd"] ** 2 / tasks) / tasks, 0)
    covariance = float(sums["resolved_cost"]) / tasks - mean * share
    spread = math.sqrt(variance * share * (1 - share))
    correlation = max(-1, min(1, covariance / spread)) if spread else 0
    of_cost = student_t(tasks - 1) * math.sqrt(variance / (tasks - 1)) / mean

    def distance(share_at_end: float) -> float:
        of_share = abs(math.log(share_at_end / share))
        return math.sqrt(max(of_cost**2 + of_share**2 - 2 * correlation * of_cost * of_share, 0))

    fewest, most = share_interval(resolved, tasks)
    return math.exp(-distance(most)), math.exp(distance(fewest))


def student_t(freedom: int) -> float:
    # scipy is slow to import.
    from scipy.special import stdtrit  # type: ignore[import-untyped]

    return float(stdtrit(freedom, 0.975))
