"""Saved attention states for the starts of prompts, and the choice of which to keep.

Nobody says where a step's instructions end. They are found as the start that a prompt shares with
recent ones, whose tokens are remembered long after their states are gone.
"""

import mmap
from collections import Counter, deque
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tierline_workers.llama.token_tree import Tokens

_MIN_BUDGET_BYTES = 256 * 2**20
# An eviction compares each with every recent prompt, and hundreds of short ones would fit.
MAX_PREFIXES = 64
_RECENT_PROMPTS = 256
# Reading fewer tokens again is about as quick as copying a state.
_WORTH_COPYING_TOKENS = 8
# A tail that no other prompt has shared is a gamble: it may be a new step or a conversation.
_WORTH_GAMBLING_TOKENS = 64
# A spare is a state that no recent prompt had use for. One more is kept for each recent prompt that
# went on from another. With no limit, what never comes again would in time fill the whole budget.
FEWEST_SPARES = 8
# Inputs often open with the same few words, which then pass for the end of the instructions.
_SLACK_TOKENS = 16


@dataclass(frozen=True, eq=False)
class Text:
    """Tokens, and whose they are."""

    tokens: Tokens
    tenant: str | None = None
    instruction_tokens: int = 0
    """How many come before the first word of the user."""
    attempt_id: str | None = None
    """The call that brought them, by which they are forgotten."""

    def __len__(self) -> int:
        return len(self.tokens)

    def start(self, length: int) -> Self:
        return replace(self, tokens=self.tokens[:length].copy())

    def shared_with(self, other: "Text") -> int:
        """How much of one's state may serve the other.

        A caller sees how much was reused, in its token counts and its wait, and so could spell out
        another's prompt a token at a time. Tenants therefore share whole instructions or nothing.
        """
        shared = shared_length(self.tokens, other.tokens)
        if self.tenant == other.tenant:
            return shared
        is_whole = shared >= self.instruction_tokens == other.instruction_tokens
        return self.instruction_tokens if is_whole else 0


@dataclass(frozen=True, eq=False)
class Prefix:
    text: Text
    state: NDArray[np.uint8]
    is_gamble: bool


class PrefixStore:
    """Holds at most `budget_bytes` or `budget_tokens`, whichever is more."""

    def __init__(self, *, budget_tokens: int, budget_bytes: int = _MIN_BUDGET_BYTES) -> None:
        self._budget_tokens = budget_tokens
        self._budget_bytes = budget_bytes
        self.prefixes: list[Prefix] = []
        """The one unused for longest comes first."""
        self._recent: deque[Text] = deque(maxlen=_RECENT_PROMPTS)
        self._went_on: deque[bool] = deque(maxlen=_RECENT_PROMPTS)
        """Whether each of those began with about the whole of an earlier one."""
        self._recurring_tokens = 0
        """How much of the latest prompt an earlier one had too."""

    def forget(self, attempt_ids: Container[str | None]) -> set[str | None]:
        """Returns the attempts of which something is left."""
        self.prefixes = [p for p in self.prefixes if p.text.attempt_id not in attempt_ids]
        recent = [text for text in self._recent if text.attempt_id not in attempt_ids]
        self._recent = deque(recent, maxlen=_RECENT_PROMPTS)
        return {text.attempt_id for text in (*recent, *(p.text for p in self.prefixes))}

    def note(self, prompt: Text) -> None:
        """Call for each prompt, once the state that it replaces has been dealt with."""
        shares = [(prompt.shared_with(earlier), len(earlier)) for earlier in self._recent]
        self._recurring_tokens = max((shared for shared, _ in shares), default=0)
        self._went_on.append(any(size - shared < _WORTH_COPYING_TOKENS for shared, size in shares))
        self._recent.append(prompt)

    def find(self, prompt: Text, *, held_tokens: int) -> Prefix | None:
        """The best start for `prompt`, if it beats the `held_tokens` that need no copying."""
        best = _closest(self.prefixes, prompt)
        if not best or prompt.shared_with(best.text) < held_tokens + _WORTH_COPYING_TOKENS:
            return None
        self.prefixes.remove(best)
        self.prefixes.append(best)
        return best

    def lengths_to_save(self, live: Text, *, staying_tokens: int) -> list[int]:
        """Longest first, the starts of `live` worth saving before the next prompt replaces it."""
        recurring = min(self._recurring_tokens, len(live))
        shares = {prefix: live.shared_with(prefix.text) for prefix in self.prefixes}
        lengths = []
        unique = len(live) - max(recurring, staying_tokens, *shares.values())
        if unique >= min(_WORTH_GAMBLING_TOKENS, max(len(live) // 2, _SLACK_TOKENS)):
            lengths.append(len(live))
        # A state with another input's tail does not count: it is larger, and soon evicted.
        saved = [shared for prefix, shared in shares.items() if shared >= _needed_tokens(prefix)]
        if recurring - max([staying_tokens, *saved]) >= _WORTH_COPYING_TOKENS:
            lengths.append(recurring)
        return lengths

    def add(self, text: Text, size_bytes: int, fill: Callable[[NDArray[np.uint8]], bool]) -> None:
        """`fill` copies the state, and is called only if there is room."""
        new = Prefix(text, _mapped(size_bytes), is_gamble=len(text) > self._recurring_tokens)
        kept = [prefix for prefix in self.prefixes if not self._is_replaced(prefix, by=new)] + [new]
        demand = self._demand(kept)
        # A gamble's own prompt is no sign that it is wanted.
        spares = [prefix for prefix in kept if demand[prefix] <= int(prefix.is_gamble)]
        for spare in spares[: -(FEWEST_SPARES + sum(self._went_on))]:
            kept.remove(spare)
        while not self._fits(kept):
            demand = self._demand(kept)
            kept.remove(min(kept, key=demand.__getitem__))
            if new not in kept:
                return
        self.prefixes = kept[:-1]
        if fill(new.state):
            self.prefixes.append(new)

    def _is_replaced(self, prefix: Prefix, *, by: Prefix) -> bool:
        """Whether it only adds a short tail that a single prompt had."""
        return (
            prefix.text.shared_with(by.text) == len(by.text)
            and len(prefix.text) - len(by.text) < _WORTH_GAMBLING_TOKENS
            and self._demand([by, prefix])[prefix] <= 1
        )

    def _fits(self, prefixes: list[Prefix]) -> bool:
        return len(prefixes) <= MAX_PREFIXES and (
            sum(len(prefix.state) for prefix in prefixes) <= self._budget_bytes
            or sum(len(prefix.text) for prefix in prefixes) <= self._budget_tokens
        )

    def _demand(self, prefixes: list[Prefix]) -> Counter[Prefix]:
        """How many recent prompts start with each, counting a prompt only for its longest."""
        # As bytes, because this compares every prompt with every prefix.
        starts = [(p, p.text.tokens[: _needed_tokens(p)].tobytes()) for p in prefixes]
        demand: Counter[Prefix] = Counter()
        for prompt in self._recent:
            spelt = prompt.tokens.tobytes()
            best = _closest([p for p, start in starts if spelt.startswith(start)], prompt)
            if best and prompt.shared_with(best.text) >= _needed_tokens(best):
                demand[best] += 1
        return demand


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _mapped(size_bytes: int) -> NDArray[np.uint8]:
    """It takes no memory until it is filled, and gives all back when it is dropped.

    From the heap, states of many sizes would leave holes that stay resident.
    """
    return np.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE), dtype=np.uint8)


def _needed_tokens(prefix: Prefix) -> int:
    """How much of it a prompt must share to count as using it."""
    return max(len(prefix.text) - _SLACK_TOKENS, _WORTH_COPYING_TOKENS)


def _closest(prefixes: list[Prefix], prompt: Text) -> Prefix | None:
    return max(prefixes, key=lambda p: (prompt.shared_with(p.text), -len(p.text)), default=None)
