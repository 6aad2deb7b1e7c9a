"""What a choice of version and threshold gave, or would have given, on a run of steps.

Whatever is unknown counts against the choice, so that a gap can delay a certificate but never
earn one.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierline_policies.quality import Floor

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """One entry for each step, oldest first."""

    score: Floats
    """Zero where the cheap answer could not be served at any threshold."""
    cheap_is_right: Flags
    strong_is_right: Flags
    they_agree: Flags
    has_strong_answer: Flags
    is_sampled: Flags
    """The strong tier was to be asked, whatever the cheap one said."""
    is_labelled: Flags
    """By a census or a random sample. A complaint is no label here."""
    is_census: Flags
    arrival: NDArray[np.integer[Any]]
    """Rises in the order in which the labels came."""

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, which: slice | Flags) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def escalation_rate(self, threshold: float) -> float:
        return float(np.mean(self.score < threshold)) if len(self) else 1

    def final_is_right(self, threshold: float) -> Flags:
        return np.where(self.score >= threshold, self.cheap_is_right, self.strong_is_right)


def known_results(floor: Floor, evidence: Evidence, threshold: float) -> Floats:
    """One for each step that speaks to the floor, in the steps' order."""
    return _results(floor, evidence, threshold)[_is_known(floor, evidence)]


def sound_results(floor: Floor, evidence: Evidence, threshold: float) -> Floats:
    """The results in an order at any point of which a test may stop."""
    results, is_known = _results(floor, evidence, threshold), _is_known(floor, evidence)
    if floor.min_agreement:
        return results[is_known]
    if not evidence.is_census.any():
        return results[is_known][np.argsort(evidence.arrival[is_known], kind="stable")]
    # Wrong answers may be the slower to get their labels, so a census leaves no step out.
    return results[is_known | is_awaited(floor, evidence)]


def is_awaited(floor: Floor, evidence: Evidence) -> Flags:
    """The steps that a census has passed over."""
    has_begun = np.maximum.accumulate(evidence.is_census)
    has_not_ended = np.maximum.accumulate(evidence.is_census[::-1])[::-1]
    counts = evidence.is_sampled if floor.max_loss else floor.min_accuracy is not None
    awaited: Flags = has_begun & has_not_ended & ~evidence.is_labelled & counts
    return awaited


def _is_known(floor: Floor, evidence: Evidence) -> Flags:
    if floor.min_accuracy:
        return evidence.is_labelled
    return evidence.is_sampled & evidence.is_labelled if floor.max_loss else evidence.is_sampled


def _results(floor: Floor, evidence: Evidence, threshold: float) -> Floats:
    is_served = evidence.score >= threshold
    if floor.min_accuracy:
        return (evidence.final_is_right(threshold) & evidence.is_labelled).astype(float)
    if floor.min_agreement:
        return (evidence.they_agree | ~is_served).astype(float)
    strong_may_be_right = evidence.strong_is_right | ~evidence.has_strong_answer
    gain = evidence.cheap_is_right.astype(float) - strong_may_be_right
    return np.where(is_served & ~evidence.they_agree, np.where(evidence.is_labelled, gain, -1), 0)
