"""Reads guesses at a reply's next tokens along with its last one, since a batch is cheaper.

A guess is used only if the sampler then picks the same token, so the model still decides.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tierline_workers.models.context import BATCH_TOKENS, Context

Guesser = Callable[[list[int]], list[int]]
"""From the prompt and the reply so far, the tokens that may follow."""

# On a CPU a batch of four costs over two single tokens, so only a likely guess pays.
_MIN_MATCH_TOKENS = 4
_LONG_MATCH_TOKENS = 8
_SHORT_GUESS_TOKENS = 3
_LONG_GUESS_TOKENS = 7


def look_up(tokens: list[int]) -> list[int]:
    """If the text is repeating an earlier passage, how that passage went on."""
    array = np.array(tokens, dtype=np.int32)
    ends = np.flatnonzero(array[:-1] == array[-1])
    matched = 1
    while matched < _LONG_MATCH_TOKENS and len(inside := ends[ends >= matched]):
        longer = inside[array[inside - matched] == array[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _MIN_MATCH_TOKENS:
        return []
    start = int(ends[-1]) + 1
    length = _LONG_GUESS_TOKENS if matched == _LONG_MATCH_TOKENS else _SHORT_GUESS_TOKENS
    return tokens[start : start + length]


class ReplyReader:
    """Feeds one reply to a context that has read its prompt."""

    def __init__(self, context: Context, guess: Guesser | None) -> None:
        self._context = context
        self._guess = guess if context.can_rewind else None
        self._guessed: deque[int] = deque()
        """Read by the model, but not yet written."""

    def logits_after(self, written: list[int], *, most_guesses: int) -> NDArray[np.float32]:
        """The next token's scores, given the tokens written since the last call."""
        context, unread = self._context, list(written)
        while unread and self._guessed and unread[0] == self._guessed[0]:
            del unread[0], self._guessed[0]
        if unread:
            context.rewind(len(self._guessed))
            self._guessed.clear()
            if self._guess and most_guesses:
                self._guessed.extend(self._guess(context.tokens + unread)[:most_guesses])
            while len(unread) + len(self._guessed) > BATCH_TOKENS:
                context.read(unread[: BATCH_TOKENS // 2])
                del unread[: BATCH_TOKENS // 2]
            context.read([*unread, *self._guessed], scored=len(self._guessed) + 1)
        return context.logits(back=len(self._guessed))
