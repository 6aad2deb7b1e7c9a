"""What a choice of version and threshold gave, or would have given, on a run of steps.

Whatever is unknown counts against the choice, so that a gap can delay a certificate but never
earn one.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tierline_policies.routing.quality import Floor

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """One entry for each step, oldest first."""

    score: Floats
    """Zero where the cheap answer could not be served at any threshold."""
    cheap_is_right: Flags
    strong_is_right: Flags
    strong_may_be_right: Flags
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
    if not (floor.min_agreement or evidence.is_census.any()):
        return results[is_known][np.argsort(evidence.arrival[is_known], kind="stable")]
    # Wrong answers may be the slower to get their labels, so a census leaves no step out.
    return results[is_known | is_awaited(floor, evidence)]


def is_awaited(floor: Floor, evidence: Evidence) -> Flags:
    """The steps that a census has passed over or, for agreement, that lack the strong answer."""
    if floor.min_agreement:
        return evidence.is_sampled & ~evidence.has_strong_answer
    has_not_ended = np.maximum.accumulate(evidence.is_census[::-1])[::-1]
    awaited: Flags = has_not_ended & ~evidence.is_labelled
    return awaited & evidence.is_sampled if floor.max_loss else awaited


def _is_known(floor: Floor, evidence: Evidence) -> Flags:
    if floor.min_accuracy:
        return evidence.is_labelled
    needed = evidence.is_labelled if floor.max_loss else evidence.has_strong_answer
    return evidence.is_sampled & needed


def _results(floor: Floor, evidence: Evidence, threshold: float) -> Floats:
    is_served = evidence.score >= threshold
    if floor.min_accuracy:
        return (evidence.final_is_right(threshold) & evidence.is_labelled).astype(float)
    if floor.min_agreement:
        return (evidence.they_agree | ~is_served).astype(float)
    gain = evidence.cheap_is_right.astype(float) - evidence.strong_may_be_right
    return np.where(is_served & ~evidence.they_agree, np.where(evidence.is_labelled, gain, -1), 0)
