"""The gate's two regressions: ridge for each group of features, and logistic to combine them."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

PENALTIES = np.logspace(-1, 3.5, 10)
"""In units of a row's mean squared length, so that they suit features of any scale."""
MIN_RARER_ROWS = 5
FOLDS = 10


def fit_ridge(features: Floats, did_do: Floats) -> tuple[Floats, Floats]:
    """Weights, with the offset last, and each row's score from a fit that leaves that row out.

    The penalty is the one with the least leave-one-out error, and all is zero if none beats the
    base rate. Scores are scaled to be about the change in log odds.
    """
    rows, columns = features.shape
    weights, scores = np.zeros(columns + 1), np.zeros(rows)
    means = features.mean(axis=0)
    centred = features - means
    spread = float(np.vdot(centred, centred)) / rows
    if spread < 1e-10 or min(did_do.sum(), rows - did_do.sum()) < MIN_RARER_ROWS:
        return weights, scores
    target = (did_do - did_do.mean()) / did_do.var()
    squares, axes = _principal_axes(centred)
    projected = centred @ axes
    moments = projected.T @ target
    squared = projected**2
    # Chance alone often saves one row's worth of error, and seldom two.
    least_error = float(target @ target) * (1 - 2 / rows)
    for penalty in PENALTIES * spread:
        shrink = 1 / (squares + penalty)
        leverage = squared @ shrink
        fitted = projected @ (shrink * moments)
        # The 1/rows is the offset's leverage. The last factor takes out the other rows' base
        # rate, which would give this row's result away.
        left_out = target - (target - fitted) / (1 - leverage - 1 / rows) * (1 - 1 / rows)
        error = float(np.sum((target - left_out) ** 2))
        if error < least_error:
            least_error, scores = error, left_out
            slopes = axes @ (shrink * moments)
            weights = np.append(slopes, -means @ slopes)
    return weights, scores


def fit_blend(scores: Floats, did_do: Floats) -> tuple[Floats, Floats]:
    """Logistic weights, with the offset last, and each row's chance from the other folds."""
    folds = np.empty(len(did_do), np.int64)
    # Folds with equal shares of failures, or a fold's base rate would tell of its results.
    folds[np.argsort(did_do, kind="stable")] = np.arange(len(did_do)) % FOLDS
    held_out = np.empty(len(did_do))
    for fold in range(FOLDS):
        held = folds == fold
        held_out[held] = chances(scores[held], _fit_logistic(scores[~held], did_do[~held]))
    return _fit_logistic(scores, did_do), held_out


def linear(features: Floats, weights: Floats) -> Floats:
    return np.asarray(features @ weights[:-1] + weights[-1])


def chances(scores: Floats, weights: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-np.clip(linear(scores, weights), -30, 30))))


def _principal_axes(centred: Floats) -> tuple[Floats, Floats]:
    if len(centred) >= centred.shape[1]:
        return np.linalg.eigh(centred.T @ centred)
    squares, left = np.linalg.eigh(centred @ centred.T)
    kept = squares > 1e-9 * squares[-1]
    return squares[kept], centred.T @ (left[:, kept] / np.sqrt(squares[kept]))


def _fit_logistic(scores: Floats, did_do: Floats) -> Floats:
    # Platt's softened targets keep chances off 0 and 1 when one result is rare or absent.
    passes, failures = did_do.sum(), len(did_do) - did_do.sum()
    target = np.where(did_do, (passes + 1) / (passes + 2), 1 / (failures + 2))
    design = np.column_stack([scores, np.ones(len(scores))])
    prior = np.append(np.ones(scores.shape[1]), 1e-6)

    def loss(weights: Floats) -> float:
        odds = design @ weights
        return float(np.sum(np.logaddexp(0, odds) - target * odds) + prior @ weights**2 / 2)

    weights = np.zeros(design.shape[1])
    for _ in range(50):
        chance = chances(scores, weights)
        curvature = (design.T * (chance * (1 - chance))) @ design + np.diag(prior)
        step = np.linalg.solve(curvature, design.T @ (target - chance) - prior * weights)
        while np.abs(step).max() > 1e-6 and loss(weights + step) > loss(weights):
            step /= 2
        weights = weights + step
        if np.abs(step).max() <= 1e-6:
            break
    return weights
