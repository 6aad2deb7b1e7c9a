"""Picks each token of one reply, within a grammar if there is one."""

import secrets
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tierline.wire.model import EngineError
from tierline_workers.llama.grammar import Grammar
from tierline_workers.llama.native import apply_sampler
from tierline_workers.llama.params import SamplingParams
from tierline_workers.llama.token_tree import Tokens
from tierline_workers.llama.vocabulary import Vocabulary

_PENALTY_WINDOW_TOKENS = 64
_LIKELY_TOKENS = 64
_NEGLIGIBLE_SHARE = 0.01


class Sampler:
    """Holds native memory: `close` it."""

    def __init__(self, vocabulary: Vocabulary, params: SamplingParams, grammar: str | None) -> None:
        self._vocabulary = vocabulary
        self.grammar = None if grammar is None else Grammar.parse(vocabulary, grammar)
        self._chain = _chain(params, vocabulary.size)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._chain)
        if self.grammar:
            self.grammar.close()

    def pick(self, logits: NDArray[np.float32]) -> int:
        """The next token. Pass it to `accept` before picking another."""
        # Checking one token is far cheaper than listing all that fit, and it usually passes.
        token = self._choose(self._vocabulary.writable_tokens, logits)
        if self.grammar and not self.grammar.allows(token):
            token = self._choose(self.grammar.allowed(), logits)
        return token

    def accept(self, token: int) -> None:
        if self.grammar:
            self.grammar.accept(token)
        llama_cpp.llama_sampler_accept(self._chain, token)

    def odds(self, logits: NDArray[np.float32], token: int) -> dict[int, float]:
        """The probabilities of `token` and its likeliest rivals, among what the grammar allows."""
        writable = self._vocabulary.writable_tokens
        scores = logits[writable]
        weights = np.zeros(len(logits))
        weights[writable] = np.exp(scores - scores.max(), dtype=np.float64)
        best = writable[np.argpartition(scores, -_LIKELY_TOKENS)[-_LIKELY_TOKENS:]]
        likely = np.union1d(best, [token]).astype(np.int32)
        total_weight = weights.sum()
        if self.grammar:
            rest_weight = total_weight - weights[likely].sum()
            likely = self.grammar.allowed_among(likely)
            total_weight = weights[likely].sum()
            if rest_weight > _NEGLIGIBLE_SHARE * total_weight:
                total_weight = weights[self.grammar.allowed()].sum()
        return {int(each): float(weights[each] / total_weight) for each in likely}

    def satisfied(self) -> bool:
        """Whether the grammar would let the reply end here."""
        return not self.grammar or self.grammar.allows(*self._vocabulary.end_tokens)

    def _choose(self, tokens: Tokens, logits: NDArray[np.float32]) -> int:
        if not len(tokens):
            raise EngineError("unsupported", "the model has no token that the schema allows next")
        candidates, chosen = apply_sampler(self._chain, tokens, logits[tokens])
        return int(candidates["id"][chosen])


def _chain(params: SamplingParams, vocabulary_size: int) -> Any:
    stages = [
        llama_cpp.llama_sampler_init_penalties(
            vocabulary_size,
            _PENALTY_WINDOW_TOKENS,
            params.repeat_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
    ]
    if params.temperature == 0:
        stages.append(llama_cpp.llama_sampler_init_greedy())
    else:
        # The largest 32-bit value means "random" to llama.cpp.
        seed = (secrets.randbits(32) if params.seed is None else params.seed) % (2**32 - 1)
        stages += [
            llama_cpp.llama_sampler_init_top_k(params.top_k),
            llama_cpp.llama_sampler_init_top_p(params.top_p, 1),
            llama_cpp.llama_sampler_init_min_p(params.min_p, 1),
            llama_cpp.llama_sampler_init_temp(params.temperature),
            llama_cpp.llama_sampler_init_dist(seed),
        ]
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for stage in stages:
        llama_cpp.llama_sampler_chain_add(chain, stage)
    return chain
