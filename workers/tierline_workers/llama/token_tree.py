"""A vocabulary arranged by spelling: a token's parent is the longest token that it starts with."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class TokenTree:
    def __init__(self, pieces: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        """Tokens that print nothing are left out, unless they end a reply."""
        self._pieces = pieces
        printing = (token for token, piece in enumerate(pieces) if piece)
        self._in_order = sorted(set(printing).difference(end_tokens), key=pieces.__getitem__)
        roots = list(end_tokens)
        parents = [len(pieces)] * len(pieces)
        ancestors: list[int] = []
        for token in self._in_order:
            while ancestors and not pieces[token].startswith(pieces[ancestors[-1]]):
                ancestors.pop()
            if ancestors:
                parents[token] = ancestors[-1]
            else:
                roots.append(token)
            ancestors.append(token)
        self.roots: Tokens = np.array(roots, dtype=np.int32)
        """The end tokens, and about one token for each byte."""
        self._by_parent = np.argsort(parents, kind="stable").astype(np.int32)
        self._child_counts = np.bincount(parents, minlength=len(pieces))
        self._first_child = np.cumsum(self._child_counts) - self._child_counts

    def children(self, parents: Tokens) -> Tokens:
        counts = self._child_counts[parents]
        shifts = self._first_child[parents] - (np.cumsum(counts) - counts)
        children: Tokens = self._by_parent[np.repeat(shifts, counts) + np.arange(counts.sum())]
        return children

    def longer_than(self, start: bytes) -> Iterator[int]:
        """The tokens that spell `start` and more."""
        first = bisect_right(self._in_order, start, key=self._pieces.__getitem__)
        for index in range(first, len(self._in_order)):
            token = self._in_order[index]
            if not self._pieces[token].startswith(start):
                return
            yield token
