"""Picks one of a fixed set of answers from an embedding, and says how likely it is to be right."""

import io
import json
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierline_policies.learned.ridge import Floats, kernel, leads, solve

Origin = Literal["name", "example", "teacher", "label", "seen"]
"""A choice's own name; a user's example; the strong tier's answer; a true label; an input that
the head served itself, and that has no answer."""

_FORMAT = 1
# The larger a row's ridge, the less the head bends to fit it.
_RIDGES = {"name": 0.1, "example": 0.15, "label": 0.15, "teacher": 0.6, "seen": 0.7}
_OVERRULED_RIDGE = 1e4
# The strong tier is asked the hard cases and misses many, so agreeing with it says little.
_CALIBRATION_WEIGHTS = {"name": 0, "example": 1, "label": 1, "teacher": 0.1}
_ABSTAINING_SHARE = 0.002
# Between unit vectors. Embedding one text twice gives rounding errors below this.
_SAME_DISTANCE = 0.01
# An intercept and a slope, in log odds. With few rows the curve stays near these, so that a
# threshold means much the same from one version to the next.
_USUAL_CURVE = np.array([-0.55, 8.3])
_CURVE_SPREAD = np.array([0.15, 2.0])
_LEAST_SLOPE = 0.5
_NEWTON_STEPS = 25


@dataclass(frozen=True)
class Guesses:
    answers: list[str]
    scores: NDArray[np.float64]
    """From 0 to 1. Exactly 0 is an abstention: the input is unlike anything seen."""


@dataclass(frozen=True, eq=False)
class Head:
    """It holds the vectors that it was trained on."""

    choices: tuple[str, ...]
    centre: Floats
    directions: Floats
    lengths: Floats
    """Each training row is the centre, plus its direction times its length."""
    weights: Floats
    curve: NDArray[np.float64]
    reach: float
    """It abstains on an input further than this from every training row."""

    def guess(self, vectors: ArrayLike, allowed: Collection[str] | None = None) -> Guesses:
        """Where it knows none of `allowed`, it abstains with an empty answer."""
        rows = _as_rows(vectors, len(self.centre))
        columns = [i for i, name in enumerate(self.choices) if allowed is None or name in allowed]
        if not columns:
            return Guesses([""] * len(rows), np.zeros(len(rows)))
        directions, lengths = _polar(rows - self.centre)
        cosines = directions @ self.directions.T
        best, margins = leads((kernel(cosines) @ self.weights)[:, columns])
        is_near = _distances(cosines, lengths, self.lengths).min(1) <= self.reach
        answers = [self.choices[columns[column]] for column in best]
        return Guesses(answers, _chance(self.curve, margins) * is_near)

    def to_bytes(self) -> bytes:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        # As JSON, because numpy's strings drop trailing NULs.
        arrays |= {"format": _FORMAT, "choices": json.dumps(self.choices).encode()}
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Head":
        """Raises ValueError."""
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as saved:
                if saved["format"] != _FORMAT:
                    raise ValueError(f"its format is {saved['format']}, not {_FORMAT}")
                arrays = {field.name: saved[field.name] for field in fields(cls)}
            choices = tuple(json.loads(arrays.pop("choices").item()))
            return cls(choices, reach=float(arrays.pop("reach")), **arrays)
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"cannot read this head ({error}); train a new version") from error


def fit(
    vectors: ArrayLike, answers: Sequence[str | None], origins: Sequence[Origin]
) -> tuple[Head, Guesses]:
    """The head, and its guess for each row had that row been left out.

    The answer of a `seen` row is ignored. Raises ValueError.
    """
    rows = _as_rows(vectors)
    if not len(rows) == len(answers) == len(origins):
        raise ValueError("give one answer and one origin for each vector")
    pairs = enumerate(zip(answers, origins, strict=True))
    given = {i: answer for i, (answer, origin) in pairs if answer is not None and origin != "seen"}
    if not given:
        raise ValueError("no row has an answer; give at least one")
    order = [*given, *(i for i in range(len(rows)) if i not in given)]
    kinds = np.array([origins[i] if i in given else "seen" for i in order])
    choices = tuple(sorted(set(given.values())))
    column_of = {choice: column for column, choice in enumerate(choices)}
    truth = np.array([column_of[answer] for answer in given.values()])

    centre = rows.mean(0)
    directions, lengths = _polar(rows[order] - centre)
    cosines = directions @ directions.T
    nearest, reach, is_overruled = _survey(_distances(cosines, lengths, lengths), kinds)
    ridges = np.where(is_overruled, _OVERRULED_RIDGE, [_RIDGES[kind] for kind in kinds])
    targets = (truth[:, None] == np.arange(len(choices))).astype(np.float32)
    weights, votes = solve(kernel(cosines), ridges.astype(np.float32), targets)

    best, margins = leads(votes)
    known = len(given)
    trust = [_CALIBRATION_WEIGHTS[kind] for kind in kinds[:known]] * ~is_overruled[:known]
    curve = _fit_curve(margins[:known], best[:known] == truth, trust)
    scores = _chance(curve, margins) * (nearest <= reach)
    back = np.argsort(order)
    head = Head(choices, centre, directions, lengths, weights, curve, reach)
    return head, Guesses([choices[column] for column in best[back]], scores[back])


def _chance(curve: NDArray[np.float64], margins: ArrayLike) -> NDArray[np.float64]:
    """Of being right, from the best answer's lead over the next. Never exactly 0 or 1."""
    log_odds = (curve[0] + curve[1] * np.asarray(margins, dtype=np.float64)).clip(-20, 20)
    chances: NDArray[np.float64] = 1 / (1 + np.exp(-log_odds))
    return chances


def _fit_curve(margins: ArrayLike, is_right: ArrayLike, weights: ArrayLike) -> NDArray[np.float64]:
    """Logistic regression with a normal prior, by Newton's method."""
    features = np.column_stack([np.ones_like(margins), margins]).astype(np.float64)
    weighted = features.T * np.asarray(weights)
    precision = np.diag(_CURVE_SPREAD**-2)
    curve = _USUAL_CURVE.copy()
    for _ in range(_NEWTON_STEPS):
        chances = _chance(curve, margins)
        gradient = weighted @ (np.asarray(is_right) - chances) - precision @ (curve - _USUAL_CURVE)
        step = np.linalg.solve(weighted * chances * (1 - chances) @ features + precision, gradient)
        # A full step overshoots where the curve is far too sure.
        curve += step / max(1, np.abs(step).max())
        # A larger lead must never score lower.
        curve[1] = max(curve[1], _LEAST_SLOPE)
    return curve


def _survey(distances: Floats, kinds: NDArray[np.str_]) -> tuple[Floats, float, NDArray[np.bool_]]:
    """Each row's distance to its nearest, the head's reach, and the rows that a label replaces."""
    np.fill_diagonal(distances, np.inf)
    nearest = distances.min(1)
    is_same = distances < _SAME_DISTANCE
    is_overruled = is_same[:, kinds == "label"].any(1) & (kinds != "label")
    # Else traffic full of repeats would make every new text look strange.
    distances[is_same] = np.inf
    gaps = distances.min(1)
    gaps = gaps[np.isfinite(gaps)]
    if not len(gaps):
        return nearest, _SAME_DISTANCE, is_overruled
    return nearest, float(np.quantile(gaps, 1 - _ABSTAINING_SHARE, method="higher")), is_overruled


def _as_rows(vectors: ArrayLike, width: int | None = None) -> Floats:
    rows = np.asarray(vectors, dtype=np.float32)
    if width and not rows.size:
        return rows.reshape(0, width)
    if rows.ndim != 2 or not np.isfinite(rows).all():
        raise ValueError("give the vectors as rows of finite numbers")
    if width and rows.shape[1] != width:
        raise ValueError(f"this head takes vectors of {width} numbers, not {rows.shape[1]}")
    return rows


def _polar(offsets: Floats) -> tuple[Floats, Floats]:
    """Seen from the centre, the kernel's one width suits any embedding model and any topic."""
    lengths = np.linalg.norm(offsets, axis=1)
    return offsets / lengths.clip(1e-9)[:, None], lengths


def _distances(cosines: Floats, lengths: Floats, other_lengths: Floats) -> Floats:
    squares = cosines * (-2 * lengths[:, None])
    squares *= other_lengths
    squares += lengths[:, None] ** 2
    squares += other_lengths**2
    np.sqrt(squares.clip(0, out=squares), out=squares)
    return squares
