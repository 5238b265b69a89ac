"""Which slots of the cache are free, and which prefixes the others still hold."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rlkern.models.paged import State
from rlkern.models.prefixes import Tokens, shared_length


class Cached(NamedTuple):
    path: np.ndarray  # the slot of each token
    state: State  # of the recurrent layers, after the last token


class Slots:
    """The cache's bookkeeping. A slot holds one token in every layer; slot 0 is never given out.

    Nothing is freed when a row ends, so its next turn finds its tokens. Only when no slot is free
    does `make_room` take back what no running row holds, the longest unused first.

    `most_states` is for models with recurrent layers, whose state is large and cannot be rewound.
    Only that many sequences are kept, and a prefix serves only if it is the whole of one.
    """

    def __init__(self, most_states: int | None) -> None:
        self.capacity, self.most_states = 1, most_states
        self._free = np.empty(0, np.int32)
        self._cached: dict[Tokens, Cached] = {}  # the most recently used is last
        self._sorted: list[Tokens] = []

    def grow(self, capacity: int) -> None:
        more = np.arange(self.capacity, capacity, dtype=np.int32)
        self._free, self.capacity = np.concatenate([self._free, more]), capacity

    def make_room(self, count: int, held: Iterable[np.ndarray]) -> bool:
        """Whether `count` slots can be free while the `held` paths stay. If so, they now are."""
        if count <= len(self._free):
            return True
        used = np.zeros(self.capacity, bool)
        used[0] = True
        for path in held:
            used[path] = True
        # Half of what is left over stays free, so that this is seldom needed.
        spare = (self.capacity - np.count_nonzero(used) - count) // 2
        if spare < 0:
            return False
        for tokens, (path, _) in reversed(list(self._cached.items())):
            if (extra := np.count_nonzero(~used[path])) <= spare:
                used[path], spare = True, spare - extra
            else:
                self._forget(tokens)
        self._free = np.flatnonzero(~used).astype(np.int32)
        return True

    def take(self, count: int) -> np.ndarray:
        assert count <= len(self._free), "make_room comes first"
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def remember(self, tokens: Tokens, cached: Cached) -> None:
        if self._cached.pop(tokens, None) is None:
            insort(self._sorted, tokens)
        self._cached[tokens] = cached
        if self.most_states and len(self._cached) > self.most_states:
            self._forget(next(iter(self._cached)))

    def longest(self, tokens: Tokens) -> Cached:
        """The longest prefix of `tokens` that is in the cache."""
        if self.most_states:
            ends_alike = (
                old for old in self._cached if old[-1:] == tokens[len(old) - 1 : len(old)]
            )
            shared = {old: len(old) for old in ends_alike if old == tokens[: len(old)]}
        else:
            place = bisect_left(self._sorted, tokens)
            neighbours = self._sorted[max(0, place - 1) : place + 1]
            shared = {old: shared_length(old, tokens) for old in neighbours}
        if not shared:
            return Cached(np.empty(0, np.int32), {})
        best = max(shared, key=shared.__getitem__)
        path, state = self._cached[best]
        return Cached(path[: shared[best]], state)

    def _forget(self, tokens: Tokens) -> None:
        del self._cached[tokens], self._sorted[bisect_left(self._sorted, tokens)]
