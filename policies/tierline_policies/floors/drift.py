"""Watches the steps that a certificate serves, with CUSUM charts."""

import math
from collections.abc import Mapping

import numpy as np

from tierline_policies.floors.evidence import Evidence, Floats, known_results
from tierline_policies.routing.quality import Floor

WINDOW = 2000
"""Of labelled or audited steps."""
_FEWEST_FOR_A_BASELINE = 50
# While the mean holds its level, a chart runs for at least this many results on average.
_ALARM = math.log(1000)
# One chart looks for half as many errors again, and one for three times as many.
_EXTRA_ERRORS = np.array([0.5, 2])
_MOST_AT_RISK = np.array([0.3, 0.7])


def baselines(floor: Floor, evidence: Evidence, threshold: float) -> dict[str, float]:
    """Levels for the signs that the floor does not name, set low enough to allow for chance."""
    levels = {}
    for name, results in _other_signs(floor, evidence, threshold).items():
        if len(results) >= _FEWEST_FOR_A_BASELINE:
            mean = (results.sum() + 1) / (len(results) + 2)
            levels[name] = float(mean - 2 * math.sqrt(mean * (1 - mean) / len(results)) - 0.02)
    return levels


def find_drift(
    floor: Floor, served: Evidence, threshold: float, levels: Mapping[str, float]
) -> str | None:
    """What has fallen, in words, or None."""
    # An audit that got no answer says nothing of the cheap tier.
    answered = served if floor.min_accuracy else served[served.has_strong_answer]
    results = known_results(floor, answered, threshold)
    if fall := _fall(results, floor.level, floor.worst_result):
        mean, count = fall
        if floor.max_loss:
            return f"the loss was {-mean:.1%} on {count} steps, above the floor"
        name = floor.measure.removeprefix("min_")
        return f"{name} was {mean:.1%} on {count} steps, below the floor"
    for name, results in _other_signs(floor, served, threshold).items():
        if levels.get(name, 0) > 0 and (fall := _fall(results, levels[name], 0)):
            return f"{name} was {fall[0]:.1%} on {fall[1]} steps, down from over {levels[name]:.1%}"
    return None


def _other_signs(floor: Floor, evidence: Evidence, threshold: float) -> dict[str, Floats]:
    """Audits warn even while labels are late, and labels even while audits are few."""
    is_audit = evidence.is_sampled & evidence.has_strong_answer & (evidence.score >= threshold)
    signs = {
        "agreement": evidence.they_agree[is_audit],
        "accuracy": evidence.final_is_right(threshold)[evidence.is_labelled],
    }
    own = floor.measure.removeprefix("min_")
    return {name: flags.astype(float) for name, flags in signs.items() if name != own}


def _fall(results: Floats, level: float, worst: float) -> tuple[float, int] | None:
    """The mean and the length of the run that set off a chart."""
    for bet in np.minimum(_EXTRA_ERRORS / (level - worst), _MOST_AT_RISK / (1 - level)):
        sums = np.append(0, np.log1p(bet * (level - results)).cumsum())
        rises = sums - np.minimum.accumulate(sums)
        if rises.max() >= _ALARM:
            end = int(np.argmax(rises >= _ALARM))
            run = results[int(sums[:end].argmin()) : end]
            return float(run.mean()), len(run)
    return None
