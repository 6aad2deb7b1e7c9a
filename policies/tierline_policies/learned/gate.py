"""Predicts whether the cheap tier's answer will do, before it is asked and after.

Each group of features has a ridge regression with its own penalty, so that a thousand hashed words
cannot drown a few telling measures. A logistic regression turns their scores into a chance.
"""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierline_policies.learned.gate_features import (
    CheapAnswer,
    Reading,
    answer_features,
    prompt_features,
)

FORMAT = 1
MIN_ROWS = 50
"""Rows that are all alike count too: the gate then gives every step their base rate."""
PENALTIES = np.logspace(-1, 3.5, 10)
"""In units of a row's mean squared length, so that they suit features of any scale."""
MIN_RARER_ROWS = 5
FOLDS = 10

_BEFORE = ("embedding", "prompt_measures", "prompt_words")
_AFTER = (*_BEFORE, "answer_measures", "answer_words", "answer_shapes", "answer_edges")
_MEASURES = ("prompt_measures", "answer_measures")
_STEPS = np.arange(-2.0, 3.0)

Floats = NDArray[np.float64]
Groups = dict[str, Any]


@dataclass(frozen=True, eq=False)
class GateModel:
    arrays: dict[str, Floats]

    def before(self, vectors: ArrayLike, prompts: Sequence[str]) -> Floats:
        """The chance that the cheap answer will do, from the prompt alone."""
        return self._predict(vectors, prompts, None)

    def after(
        self, vectors: ArrayLike, prompts: Sequence[str], answers: Sequence[CheapAnswer]
    ) -> Floats:
        """The chance that this answer will do."""
        return self._predict(vectors, prompts, answers)

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, format=FORMAT, **self.arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as file:
                arrays = {name: file[name] for name in file.files}
            found = int(arrays.pop("format"))
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise ValueError("this is no stored gate; train a new one") from None
        if found != FORMAT or not {"before", "after", *_AFTER} <= set(arrays):
            raise ValueError(f"this is no gate of format {FORMAT}; train a new one")
        return cls(arrays)

    def _predict(
        self, vectors: ArrayLike, prompts: Sequence[str], answers: Sequence[CheapAnswer] | None
    ) -> Floats:
        if not len(prompts):
            return np.zeros(0)
        groups = _groups(vectors, prompts, answers)
        given, known = groups["embedding"].shape[1], len(self.arrays["embedding"]) - 1
        if given != known:
            raise ValueError(f"the gate knows vectors of {known}, not {given}; train a new one")
        stage, names = ("before", _BEFORE) if answers is None else ("after", _AFTER)
        scores = [_linear(_inputs(name, groups, self.arrays), self.arrays[name]) for name in names]
        return _chances(np.column_stack(scores), self.arrays[stage])


def fit_gate(
    vectors: ArrayLike,
    prompts: Sequence[str],
    answers: Sequence[CheapAnswer],
    did_do: Sequence[bool],
) -> tuple[GateModel, Floats, Floats]:
    """A gate, and its held-out `before` and `after` for these rows.

    The penalties are chosen on all the rows, so the held-out chances flatter a little. They suit
    proposing a threshold, and not certifying one.
    """
    if len(did_do) < MIN_ROWS or len(did_do) != len(prompts):
        raise ValueError(f"too few results; give one for each prompt, and at least {MIN_ROWS}")
    results = np.asarray(did_do, np.float64)
    groups = _groups(vectors, prompts, answers)
    arrays: dict[str, Floats] = {}
    for name in _MEASURES:
        measures = groups[name].astype(np.float64)
        deviations = measures.std(axis=0)
        arrays[f"{name}_means"] = measures.mean(axis=0)
        arrays[f"{name}_deviations"] = np.where(deviations > 1e-6, deviations, 1)
    scores = np.empty((len(results), len(_AFTER)))
    for column, name in enumerate(_AFTER):
        arrays[name], scores[:, column] = fit_ridge(_inputs(name, groups, arrays), results)
    arrays["before"], before = _fit_blend(scores[:, : len(_BEFORE)], results)
    arrays["after"], after = _fit_blend(scores, results)
    return GateModel(arrays), before, after


def _groups(
    vectors: ArrayLike, prompts: Sequence[str], answers: Sequence[CheapAnswer] | None
) -> Groups:
    embedding = np.asarray(vectors, np.float32)
    if embedding.ndim != 2 or len(embedding) != len(prompts) or not np.isfinite(embedding).all():
        raise ValueError("the vectors do not match the prompts; give one finite vector for each")
    if answers is not None and len(answers) != len(prompts):
        raise ValueError("the answers do not match the prompts; give one for each")
    rows = []
    for index, prompt in enumerate(map(Reading, prompts)):
        row = prompt_features(prompt)
        rows.append(row if answers is None else row | answer_features(prompt, answers[index]))
    return {"embedding": embedding} | {name: np.stack([r[name] for r in rows]) for name in rows[0]}


def _inputs(name: str, groups: Groups, arrays: dict[str, Floats]) -> Floats:
    features = np.asarray(groups[name], np.float64)
    if name not in _MEASURES:
        return features
    # Soft steps let "too short" and "too long" both count, and bound what an outlier can do.
    standard = (features - arrays[f"{name}_means"]) / arrays[f"{name}_deviations"]
    return np.asarray(np.tanh(standard[:, :, None] - _STEPS).reshape(len(features), -1))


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


def _fit_blend(scores: Floats, did_do: Floats) -> tuple[Floats, Floats]:
    """Logistic weights, with the offset last, and each row's chance from the other folds."""
    folds = np.empty(len(did_do), np.int64)
    # Folds with equal shares of failures, or a fold's base rate would tell of its results.
    folds[np.argsort(did_do, kind="stable")] = np.arange(len(did_do)) % FOLDS
    held_out = np.empty(len(did_do))
    for fold in range(FOLDS):
        held = folds == fold
        held_out[held] = _chances(scores[held], _fit_logistic(scores[~held], did_do[~held]))
    return _fit_logistic(scores, did_do), held_out


def _linear(features: Floats, weights: Floats) -> Floats:
    return np.asarray(features @ weights[:-1] + weights[-1])


def _chances(scores: Floats, weights: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-np.clip(_linear(scores, weights), -30, 30))))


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
        chance = _chances(scores, weights)
        curvature = (design.T * (chance * (1 - chance))) @ design + np.diag(prior)
        step = np.linalg.solve(curvature, design.T @ (target - chance) - prior * weights)
        while np.abs(step).max() > 1e-6 and loss(weights + step) > loss(weights):
            step /= 2
        weights = weights + step
        if np.abs(step).max() <= 1e-6:
            break
    return weights
