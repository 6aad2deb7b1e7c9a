"""Kernel ridge regression on one-hot answers, which also learns from rows that have none."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_KERNEL_SHARPNESS = 2
_VOTE_SHARPNESS = 15
_SELF_TRAINING_ROUNDS = 2
# A few broad choices do not form tight clusters, and presuming answers only makes it too sure.
_LEAST_CHOICES_TO_SELF_TRAIN = 20
_EVENING_ROUNDS = 20
_MOST_UNEVENNESS = 0.7
_MOST_TILT = 4.5


def kernel(cosines: Floats) -> Floats:
    values = cosines - np.float32(1)
    values *= _KERNEL_SHARPNESS
    np.exp(values, out=values)
    return values


def leads(votes: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Each row's best column, and its lead over the next, or over no vote at all."""
    if votes.shape[1] == 1:
        return np.zeros(len(votes), dtype=np.intp), votes[:, 0]
    second, first = np.partition(votes, -2, axis=1)[:, -2:].T
    return votes.argmax(1), first - second


def solve(gram: Floats, ridges: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Each row's weights, and its leave-one-out votes. `targets` covers the first rows only.

    Overwrites `gram`.
    """
    known = len(targets)
    gram[np.diag_indices_from(gram)] += ridges
    # The leading block of this factor is the factor of the rows with answers.
    root = _invert_lower(np.linalg.cholesky(gram))
    weights, known_votes = _regress(root[:known, :known], targets)
    if known == len(gram):
        return weights, known_votes
    votes = gram[known:, :known] @ weights
    if targets.shape[1] < _LEAST_CHOICES_TO_SELF_TRAIN:
        return np.vstack([weights, np.zeros_like(votes)]), np.vstack([known_votes, votes])
    lead_before = leads(votes)[1].mean()
    for _ in range(_SELF_TRAINING_ROUNDS):
        weights, votes = _regress(root, np.vstack([targets, _presume(votes, targets.sum(0))]))
        votes = votes[known:]
    # Believing its own guesses widens the leads, which is no reason to be surer.
    lead_after = leads(votes)[1].mean()
    scale = lead_before / lead_after if 0 < lead_before < lead_after else np.float32(1)
    # Presumed answers echo the given ones, so the latter's votes come from before them.
    return weights * scale, np.vstack([known_votes, votes * scale])


def _regress(root: Floats, targets: Floats) -> tuple[Floats, Floats]:
    weights = root.T @ (root @ targets)
    return weights, targets - weights / np.einsum("ij,ij->j", root, root)[:, None]


def _presume(votes: Floats, known_counts: Floats) -> Floats:
    """Soft answers for the rows that have none."""
    odds = np.exp(_VOTE_SHARPNESS * (votes - votes.max(1, keepdims=True)))
    odds *= _evening(odds, known_counts)
    presumed: Floats = odds / odds.sum(1, keepdims=True)
    return presumed


def _evening(odds: Floats, known_counts: Floats) -> Floats:
    """A factor for each choice, larger for those that win few rows.

    Among many choices that are about equally common, one that wins many rows has mostly taken
    them from its neighbours. Where traffic is plainly uneven, the counts are left alone.
    """
    tilt = np.ones_like(known_counts)
    counts = (1 / odds.sum(1)) @ odds
    if counts.std() > _MOST_UNEVENNESS * counts.mean():
        return tilt
    for _ in range(_EVENING_ROUNDS):
        counts = known_counts + tilt * ((1 / (odds @ tilt)) @ odds)
        tilt *= np.sqrt(counts.mean() / counts)
        tilt.clip(1 / _MOST_TILT, _MOST_TILT, out=tilt)
    return tilt


def _invert_lower(lower: Floats) -> Floats:
    """In place, by halves: numpy's own inverse ignores the zeros, and is many times slower."""
    half = len(lower) // 2
    if half < 32:
        lower[:] = np.linalg.inv(lower)
    else:
        top, bottom = _invert_lower(lower[:half, :half]), _invert_lower(lower[half:, half:])
        lower[half:, :half] = -bottom @ (lower[half:, :half] @ top)
    return lower
