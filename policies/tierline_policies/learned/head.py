"""Picks one of a fixed set of answers from an embedding, by kernel ridge regression."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Origin = Literal["name", "example", "teacher", "label"]
"""A choice's own name; a user's example; the strong tier's answer; a true label."""

DEFAULT_MIN_CONFIDENCE = 0.5


@dataclass(frozen=True)
class Guesses:
    answers: list[str]
    scores: NDArray[np.float64]
    """From 0 to 1. Exactly 0 is an abstention: the input is unlike anything seen."""


@dataclass(frozen=True, eq=False)
class Head:
    choices: tuple[str, ...]
    rows: NDArray[np.float32]
    weights: NDArray[np.float32]
    least_likeness: float

    def guess(self, vectors: ArrayLike, allowed: Collection[str] | None = None) -> Guesses:
        kernel = np.exp(2 * (np.asarray(vectors, dtype=np.float32) @ self.rows.T - 1))
        return self._guesses(kernel @ self.weights, kernel.max(1), allowed)

    def _guesses(
        self,
        votes: NDArray[np.float32],
        likeness: NDArray[np.float32],
        allowed: Collection[str] | None,
    ) -> Guesses:
        is_allowed = np.array([allowed is None or choice in allowed for choice in self.choices])
        chances = np.exp(10 * (votes - votes.max(1, keepdims=True)), dtype=np.float64)
        chances = chances / chances.sum(1, keepdims=True) * is_allowed
        scores = chances.max(1) * (likeness >= self.least_likeness)
        return Guesses([self.choices[best] for best in chances.argmax(1)], scores)

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(
            file,
            format=0,
            choices=self.choices,
            rows=self.rows,
            weights=self.weights,
            least=self.least_likeness,
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Head":
        saved = np.load(io.BytesIO(data), allow_pickle=False)
        return cls(
            tuple(saved["choices"].tolist()), saved["rows"], saved["weights"], float(saved["least"])
        )


def fit(
    vectors: ArrayLike, answers: Sequence[str], origins: Sequence[Origin]
) -> tuple[Head, Guesses]:
    """The head, and its guess for each row had that row been left out."""
    rows = np.asarray(vectors, dtype=np.float32)
    choices = tuple(sorted(set(answers)))
    targets = (np.array(answers)[:, None] == np.array(choices)).astype(np.float32)
    kernel = np.exp(2 * (rows @ rows.T - 1))
    inverse = np.linalg.inv(
        kernel + np.diag([0.6 if o == "teacher" else 0.3 for o in origins]).astype(np.float32)
    )
    weights = inverse @ targets
    np.fill_diagonal(kernel, 0)
    likeness = kernel.max(1)
    head = Head(choices, rows, weights, float(np.quantile(likeness, 0.003)))
    return head, head._guesses(targets - weights / inverse.diagonal()[:, None], likeness, None)
