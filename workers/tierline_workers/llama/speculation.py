"""Guesses how the model will split forced text into tokens, so that one pass can check them all.

The grammar fixes the text but not its tokens, and the split changes what the model says next.
Free text is not guessed at: on a CPU, that measured no faster than writing it.
"""

from collections import OrderedDict
from collections.abc import Hashable

from tierline_workers.llama.grammar import Grammar
from tierline_workers.llama.vocabulary import Vocabulary

# Each guessed token takes a row of scores as long as the vocabulary.
_MAX_GUESSED_TOKENS = 32
_MAX_SPLITS = 4096

Splits = OrderedDict[int, int]
"""By the hash of a step and a forced text, the token with which the model last began that text.

A wrong one costs only time.
"""


class Guesser:
    """Follows one reply. Replies with the same `step` learn from each other."""

    def __init__(
        self, vocabulary: Vocabulary, grammar: Grammar | None, splits: Splits, step: Hashable
    ) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._splits = splits
        self._step = step
        self._forced_text = b""
        self.ends_reply = False
        """Whether the latest guess's text is all that is left, so that no split of it matters."""

    def guess(self, most_tokens: int) -> list[int]:
        """Likely tokens for the text that must come next. None of them is accepted."""
        if not self._grammar:
            return []
        self._forced_text, self.ends_reply = self._grammar.forced_text()
        if not (text := self._forced_text):
            return []
        if not self.ends_reply:
            most_tokens = min(most_tokens, _MAX_GUESSED_TOKENS)
        tokens: list[int] = []
        with self._grammar.copy() as scout:
            while text and not self.ends_reply and len(tokens) < most_tokens:
                if (token := self._splits.get(hash((self._step, text)))) is None:
                    break
                if not (text.startswith(self._vocabulary.piece(token)) and scout.allows(token)):
                    break
                scout.accept(token)
                tokens.append(token)
                text = text[len(self._vocabulary.piece(token)) :]
            return tokens + scout.take_forced(most_tokens - len(tokens))

    def is_certain(self) -> bool:
        """Whether every token that may come next spells only forced text."""
        if not (self._grammar and self._forced_text):
            return False
        return not self._grammar.allows(*self._vocabulary.tree.longer_than(self._forced_text))

    def note(self, token: int) -> None:
        """The model picked `token`."""
        if text := self._forced_text:
            self._splits[key := hash((self._step, text))] = token
            self._splits.move_to_end(key)
            if len(self._splits) > _MAX_SPLITS:
                self._splits.popitem(last=False)
            self._forced_text = text[len(self._vocabulary.piece(token)) :]
