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
from numpy.typing import ArrayLike

from tierline_policies.learned.gate_features import (
    Draft,
    Reading,
    answer_features,
    prompt_features,
)
from tierline_policies.learned.gate_fitting import Floats, chances, fit_blend, fit_ridge, linear

__all__ = ["Draft", "GateModel", "can_fit", "fit_gate"]

FORMAT = 1
MIN_ROWS = 50

_BEFORE = ("embedding", "prompt_measures", "prompt_words")
_AFTER = (*_BEFORE, "answer_measures", "answer_words", "answer_shapes", "answer_edges")
_MEASURES = ("prompt_measures", "answer_measures")
_STEPS = np.arange(-2.0, 3.0)

Groups = dict[str, Any]


@dataclass(frozen=True, eq=False)
class GateModel:
    arrays: dict[str, Floats]

    def before(self, vectors: ArrayLike, prompts: Sequence[str]) -> Floats:
        """The chance that the cheap answer will do, from the prompt alone."""
        return self._chances("before", _BEFORE, vectors, prompts, None)

    def after(self, vectors: ArrayLike, prompts: Sequence[str], drafts: Sequence[Draft]) -> Floats:
        """The chance that this answer will do."""
        return self._chances("after", _AFTER, vectors, prompts, drafts)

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

    def _chances(
        self,
        stage: str,
        names: Sequence[str],
        vectors: ArrayLike,
        prompts: Sequence[str],
        drafts: Sequence[Draft] | None,
    ) -> Floats:
        if not len(prompts):
            return np.zeros(0)
        groups = _groups(vectors, prompts, drafts)
        given, known = groups["embedding"].shape[1], len(self.arrays["embedding"]) - 1
        if given != known:
            raise ValueError(f"the gate knows vectors of {known}, not {given}; train a new one")
        scores = [linear(_inputs(name, groups, self.arrays), self.arrays[name]) for name in names]
        return chances(np.column_stack(scores), self.arrays[stage])


def can_fit(did_do: Sequence[bool]) -> bool:
    """Rows that are all alike count too: the gate then gives every step their base rate."""
    return len(did_do) >= MIN_ROWS


def fit_gate(
    vectors: ArrayLike, prompts: Sequence[str], drafts: Sequence[Draft], did_do: Sequence[bool]
) -> tuple[GateModel, Floats, Floats]:
    """A gate, and its held-out `before` and `after` for these rows.

    The penalties are chosen on all the rows, so the held-out chances flatter a little. They suit
    proposing a threshold, and not certifying one.
    """
    if not can_fit(did_do) or len(did_do) != len(prompts):
        raise ValueError(f"too few results; give one for each prompt, and at least {MIN_ROWS}")
    results = np.asarray(did_do, np.float64)
    groups = _groups(vectors, prompts, drafts)
    arrays: dict[str, Floats] = {}
    for name in _MEASURES:
        measures = groups[name].astype(np.float64)
        deviations = measures.std(axis=0)
        arrays[f"{name}_means"] = measures.mean(axis=0)
        arrays[f"{name}_deviations"] = np.where(deviations > 1e-6, deviations, 1)
    scores = np.empty((len(results), len(_AFTER)))
    for column, name in enumerate(_AFTER):
        arrays[name], scores[:, column] = fit_ridge(_inputs(name, groups, arrays), results)
    arrays["before"], before = fit_blend(scores[:, : len(_BEFORE)], results)
    arrays["after"], after = fit_blend(scores, results)
    return GateModel(arrays), before, after


def _groups(vectors: ArrayLike, prompts: Sequence[str], drafts: Sequence[Draft] | None) -> Groups:
    embedding = np.asarray(vectors, np.float32)
    if embedding.ndim != 2 or len(embedding) != len(prompts) or not np.isfinite(embedding).all():
        raise ValueError("the vectors do not match the prompts; give one finite vector for each")
    if drafts is not None and len(drafts) != len(prompts):
        raise ValueError("the drafts do not match the prompts; give one for each")
    rows = []
    for index, prompt in enumerate(map(Reading, prompts)):
        row = prompt_features(prompt)
        rows.append(row if drafts is None else row | answer_features(prompt, drafts[index]))
    return {"embedding": embedding} | {name: np.stack([r[name] for r in rows]) for name in rows[0]}


def _inputs(name: str, groups: Groups, arrays: dict[str, Floats]) -> Floats:
    features = np.asarray(groups[name], np.float64)
    if name not in _MEASURES:
        return features
    # Soft steps let "too short" and "too long" both count, and bound what an outlier can do.
    standard = (features - arrays[f"{name}_means"]) / arrays[f"{name}_deviations"]
    return np.asarray(np.tanh(standard[:, :, None] - _STEPS).reshape(len(features), -1))
