"""Turns the best answer's lead over the next into a chance of being right."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# An intercept and a slope, in log odds. With few rows the curve stays near these, so that a
# threshold means much the same from one version to the next.
_USUAL = np.array([-0.55, 8.3])
_SPREAD = np.array([0.15, 2.0])
_LEAST_SLOPE = 0.5
_STEPS = 25


def chance(curve: NDArray[np.float64], margins: ArrayLike) -> NDArray[np.float64]:
    """Never exactly 0 or 1."""
    log_odds = (curve[0] + curve[1] * np.asarray(margins, dtype=np.float64)).clip(-20, 20)
    chances: NDArray[np.float64] = 1 / (1 + np.exp(-log_odds))
    return chances


def fit_curve(margins: ArrayLike, is_right: ArrayLike, weights: ArrayLike) -> NDArray[np.float64]:
    """Logistic regression with a normal prior, by Newton's method."""
    features = np.column_stack([np.ones_like(margins), margins]).astype(np.float64)
    weighted = features.T * np.asarray(weights)
    precision = np.diag(_SPREAD**-2)
    curve = _USUAL.copy()
    for _ in range(_STEPS):
        chances = chance(curve, margins)
        gradient = weighted @ (np.asarray(is_right) - chances) - precision @ (curve - _USUAL)
        step = np.linalg.solve(weighted * chances * (1 - chances) @ features + precision, gradient)
        # A full step overshoots where the curve is far too sure.
        curve += step / max(1, np.abs(step).max())
        # A larger lead must never score lower.
        curve[1] = max(curve[1], _LEAST_SLOPE)
    return curve
