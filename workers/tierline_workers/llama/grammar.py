"""A reply's place in its grammar: which tokens may come next, and which must."""

import codecs
from contextlib import AbstractContextManager, closing
from typing import Any, Self

import llama_cpp
import numpy as np

from tierline.wire.model import EngineError
from tierline_workers.llama import native
from tierline_workers.llama.native import apply_sampler
from tierline_workers.llama.token_tree import Tokens
from tierline_workers.llama.vocabulary import Vocabulary

# A schema that requires itself forces text without end.
_MAX_FORCED_BYTES = 1024
# More than any token's length, so that the tokenizer sees the word in progress from its start.
_LEAD_BYTES = 128


class Grammar:
    """Holds native memory: `close` it."""

    def __init__(self, vocabulary: Vocabulary, handle: Any) -> None:
        self._vocabulary = vocabulary
        self._handle = handle
        self._lead = b""

    @classmethod
    def parse(cls, vocabulary: Vocabulary, gbnf: str) -> Self:
        """Raises EngineError."""
        handle = llama_cpp.llama_sampler_init_grammar(vocabulary.handle, gbnf.encode(), b"root")
        # llama.cpp answers a bad grammar with a null pointer, and crashes if that is used.
        if not handle:
            raise EngineError(
                "unsupported",
                f"llama.cpp cannot run the schema's grammar ({native.take_error()}); "
                "simplify the type, or route the step to a remote tier",
            )
        return cls(vocabulary, handle)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self._handle)

    def copy(self) -> AbstractContextManager[Self]:
        """One at the same place, with which to look ahead."""
        twin = type(self)(self._vocabulary, llama_cpp.llama_sampler_clone(self._handle))
        twin._lead = self._lead
        return closing(twin)

    def accept(self, token: int) -> None:
        """`token` must be allowed, or llama.cpp aborts the process."""
        llama_cpp.llama_sampler_accept(self._handle, token)
        self._lead = (self._lead + self._vocabulary.piece(token))[-_LEAD_BYTES:]

    def allows(self, *tokens: int) -> bool:
        """Whether any of them may come next."""
        return bool(len(self.allowed_among(np.array(tokens, dtype=np.int32))))

    def allowed_among(self, tokens: Tokens) -> Tokens:
        candidates, _ = apply_sampler(self._handle, tokens, 0)
        allowed: Tokens = tokens[np.isfinite(candidates["logit"])]
        return allowed

    def allowed(self) -> Tokens:
        """Every token that may come next. One whose start is refused is never looked at."""
        levels = [self._allowed_roots()]
        while len(children := self._vocabulary.tree.children(levels[-1])):
            levels.append(self.allowed_among(children))
        return np.sort(np.concatenate(levels))

    def take_forced(self, most_tokens: int) -> list[int]:
        """Accept and return the tokens of the text that must come next.

        The text is split as the tokenizer would split the whole reply. Where that depends on
        what follows, the tokens stop short.
        """
        text, ends_reply = self.forced_text()
        if not text:
            return []
        tokens = self._split(text, after=self._lead)
        if not tokens and ends_reply:
            # The model stopped inside a word, but will never read the rest.
            tokens = self._split(text, after=b"")
        taken = []
        for token in tokens[:most_tokens]:
            if self.allows(*self._vocabulary.tree.longer_than(text)) or not self.allows(token):
                break
            self.accept(token)
            taken.append(token)
            text = text[len(self._vocabulary.piece(token)) :]
        return taken

    def _allowed_roots(self) -> Tokens:
        return self.allowed_among(self._vocabulary.tree.roots)

    def forced_text(self) -> tuple[bytes, bool]:
        """The bytes that must come next, and whether the reply must end after them."""
        roots = self._allowed_roots()
        if len(roots) != 1:
            return b"", False
        text, vocabulary = b"", self._vocabulary
        with self.copy() as scout:
            while len(roots) == 1 and len(text) < _MAX_FORCED_BYTES:
                if vocabulary.is_end(root := int(roots[0])):
                    break
                scout.accept(root)
                text += vocabulary.piece(root)
                roots = scout._allowed_roots()
        return text, all(vocabulary.is_end(int(root)) for root in roots)

    def _split(self, text: bytes, *, after: bytes) -> list[int]:
        """The tokens of `text`'s whole characters; none if a token would straddle its start."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        # Some tokenizers put a space before their input, which the newline keeps apart.
        tokens = self._vocabulary.encode(decoder.decode(b"\n" + after + text), is_plain=True)
        wanted = text[: max(len(text) - len(decoder.getstate()[0]), 0)]
        start, spelt = len(tokens), b""
        while start and len(spelt) < len(wanted):
            start -= 1
            spelt = self._vocabulary.piece(tokens[start]) + spelt
        return tokens[start:] if spelt == wanted else []
