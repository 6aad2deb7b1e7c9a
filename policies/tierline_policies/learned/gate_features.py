"""What the gate sees of a prompt and of an answer. Nothing here knows the task.

Stored gates depend on every detail, so a change here needs a new `gate.FORMAT`.
"""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Row = NDArray[np.float32]
Hashes = NDArray[np.uint64]

END_CHARACTERS = 1000
"""A long text is read only this far from each end, which bounds time and memory."""
EDGE_TOKENS = 6
WORD_BUCKETS = 1024
SHAPE_BUCKETS = 512

# Thai, kana and Chinese put no space between words, so each of their characters is a token.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"
_TOKEN = re.compile(rf"\d+|[^\W\d{_UNSPACED}]+|\S|\n")
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class CheapAnswer:
    """The cheap tier's answer."""

    text: str
    confidence: float | None = None
    is_cut_off: bool = False


class Reading:
    """A text as tokens, and as their shapes: a word, a name, a number or the mark itself."""

    def __init__(self, text: str) -> None:
        self.characters = len(text)
        if len(text) > 2 * END_CHARACTERS:
            text = f"{text[:END_CHARACTERS]}\n{text[-END_CHARACTERS:]}"
        # A lone surrogate, which JSON allows, becomes a question mark.
        self.encoded = text.strip().encode(errors="replace")
        self.text = self.encoded.decode()
        written = _TOKEN.findall(self.text)
        self.tokens = list(map(str.lower, written))
        initials = "".join([token[0] for token in written])
        self.shapes = initials.translate({ord(first): _shape(first) for first in set(initials)})
        self.token_hashes = _hashes(self.tokens)
        self.shape_hashes = np.frombuffer(self.shapes.encode("utf-32-le"), "<u4").astype(np.uint64)
        self.tokens_by_shape: defaultdict[str, set[str]] = defaultdict(set)
        for token, shape in zip(self.tokens, self.shapes, strict=True):
            self.tokens_by_shape[shape].add(token)
        self.measures = _measures(self)

    def phrases(self, length: int) -> set[int]:
        return set(_grams(self.token_hashes, length)[-1].tolist())


def prompt_features(prompt: Reading) -> dict[str, Row]:
    return {
        "prompt_measures": np.array(prompt.measures, np.float32),
        "prompt_words": _bag(_grams(prompt.token_hashes, 2), WORD_BUCKETS),
    }


def answer_features(prompt: Reading, cheap: CheapAnswer) -> dict[str, Row]:
    answer = Reading(cheap.text)
    # The prompt's measures come again, since an answer is long or short for its prompt.
    measures = [*prompt.measures, *answer.measures, *_overlap(prompt, answer), *_signals(cheap)]
    return {
        "answer_measures": np.array(measures, np.float32),
        "answer_words": _bag(_grams(answer.token_hashes, 2), WORD_BUCKETS),
        "answer_shapes": _bag(_grams(answer.shape_hashes, 4), SHAPE_BUCKETS),
        "answer_edges": _bag([_edges(answer)], SHAPE_BUCKETS),
    }


def _shape(first: str) -> str:
    if first.isdigit():
        return "0"
    if first.isalpha():
        return "A" if first.isupper() else "a"
    return first


def _measures(text: Reading) -> list[float]:
    count, distinct = max(len(text.tokens), 1), len(set(text.tokens))
    kinds = [text.shapes.count(shape) for shape in "aA0\n"]
    kinds.append(len(text.tokens) - sum(kinds))
    encoded = text.encoded
    return [
        math.log1p(text.characters),
        math.log1p(distinct),
        math.log1p(len(text.text) / count),
        *(math.log1p(kind) for kind in kinds),
        *(kind / count for kind in kinds),
        len(encoded) / max(len(text.text), 1),
        # Three scales of repetition.
        distinct / count,
        len(text.phrases(4)) / count,
        math.log(len(zlib.compress(encoded, 1)) / (len(encoded) + 8)),
    ]


def _overlap(prompt: Reading, answer: Reading) -> list[float]:
    """How much of the prompt the answer leaves out, and how much it adds."""
    pairs: list[tuple[Set[object], Set[object]]] = [
        *((prompt.tokens_by_shape[shape], answer.tokens_by_shape[shape]) for shape in "aA0"),
        (prompt.phrases(3), answer.phrases(3)),
    ]
    measures = [math.log1p(answer.characters) - math.log1p(prompt.characters)]
    for asked, answered in pairs:
        measures.append(len(asked - answered) / max(len(asked), 1))
        measures.append(len(answered - asked) / max(len(answered), 1))
    return measures


def _signals(cheap: CheapAnswer) -> list[float]:
    if cheap.confidence is None or not math.isfinite(cheap.confidence):
        return [cheap.is_cut_off, 0, 0.5, 0]
    # Confidences crowd near 1, where the log odds spread them out.
    chance = min(max(cheap.confidence, 1e-4), 1 - 1e-4)
    return [cheap.is_cut_off, 1, chance, math.log(chance / (1 - chance))]


def _hashes(tokens: list[str]) -> Hashes:
    # Python's own hash differs from one process to the next.
    return np.fromiter(map(zlib.crc32, map(str.encode, tokens)), np.uint64, len(tokens))


def _grams(hashes: Hashes, longest: int) -> list[Hashes]:
    """The hashes of all runs of one token, of two, and so on."""
    grams = [hashes]
    for length in range(1, longest):
        grams.append(grams[-1][:-1] * _MIXER + hashes[length:])
    return grams


def _edges(text: Reading) -> Hashes:
    """How the text opens and closes, where refusals and unfinished answers show."""
    runs = []
    for kind, tokens, longest in (("t", text.tokens, 3), ("s", text.shapes, EDGE_TOKENS)):
        for length in range(1, longest + 1):
            runs.append(" ".join(["opens", kind, *tokens[:length]]))
            runs.append(" ".join(["closes", kind, *tokens[-length:]]))
    return _hashes(runs)


def _bag(grams: list[Hashes], buckets: int) -> Row:
    """Damped counts of unit length. Random signs make collisions cancel on average."""
    hashes, counts = np.unique(np.concatenate(grams), return_counts=True)
    mixed = (hashes ^ (hashes >> np.uint64(32))) * _MIXER
    signs = np.where(mixed >> np.uint64(63), 1.0, -1.0)
    places = (mixed >> np.uint64(32)).astype(np.int64) % buckets
    bag = np.bincount(places, signs * (1 + np.log(counts)), buckets)
    return np.asarray(bag / (np.linalg.norm(bag) or 1), np.float32)
