"""Kernel ridge regression on one-hot answers, which also learns from rows that have none."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_KERNEL_SHARPNESS = 2
_VOTE_SHARPNESS = 15
_SELF_TRAINING_ROUNDS = 2
_EVENING_ROUNDS = 20
# In log odds. It settles near ties, and is too weak to even out traffic that is really uneven.
_MOST_EVENING = 1.5


def kernel(cosines: Floats) -> Floats:
    values = cosines - np.float32(1)
    values *= _KERNEL_SHARPNESS
    np.exp(values, out=values)
    return values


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
    for _ in range(_SELF_TRAINING_ROUNDS):
        weights, votes = _regress(root, np.vstack([targets, _presume(votes, targets.sum(0))]))
        votes = votes[known:]
    # Presumed answers echo the given ones, so the latter's votes come from before them.
    return weights, np.vstack([known_votes, votes])


def _regress(root: Floats, targets: Floats) -> tuple[Floats, Floats]:
    weights = root.T @ (root @ targets)
    return weights, targets - weights / np.einsum("ij,ij->j", root, root)[:, None]


def _presume(votes: Floats, known_counts: Floats) -> Floats:
    """Soft answers, tilted toward choices that get few: a broad one swallows its neighbours."""
    odds = np.exp(_VOTE_SHARPNESS * (votes - votes.max(1, keepdims=True)))
    tilt = np.ones_like(known_counts)
    for _ in range(_EVENING_ROUNDS):
        counts = known_counts + tilt * ((1 / (odds @ tilt)) @ odds)
        tilt *= np.sqrt(counts.mean() / counts)
        tilt.clip(np.exp(-_MOST_EVENING), np.exp(_MOST_EVENING), out=tilt)
    presumed: Floats = odds * tilt / (odds @ tilt)[:, None]
    return presumed


def _invert_lower(lower: Floats) -> Floats:
    """In place, by halves: numpy's own inverse ignores the zeros, and is many times slower."""
    half = len(lower) // 2
    if half < 32:
        lower[:] = np.linalg.inv(lower)
    else:
        top, bottom = _invert_lower(lower[:half, :half]), _invert_lower(lower[half:, half:])
        lower[half:, :half] = -bottom @ (lower[half:, :half] @ top)
    return lower
