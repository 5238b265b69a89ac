"""Numbers the tokens of many sequences such that a shared prefix is numbered, and run, once."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

Tokens = tuple[int, ...]
_Text = TypeVar("_Text", str, Tokens)


def shared_length(a: _Text, b: _Text) -> int:
    """The length of the longest common prefix of two texts, or of two tuples of tokens."""
    limit = min(len(a), len(b))
    return bisect_left(range(limit), True, key=lambda n: a[: n + 1] != b[: n + 1])


class Segment(NamedTuple):
    """The part of a sequence that no earlier one has."""

    tokens: Tokens
    path: np.ndarray  # the number of each token of the whole sequence, which ends with `tokens`


class Prefixes:
    def __init__(self, known: Iterable[tuple[Tokens, np.ndarray]] = ()) -> None:
        self.paths = {(): np.empty(0, np.int64), **dict(known)}
        self.ordered = sorted(self.paths)
        self.segments: list[Segment] = []
        self.count = 0  # of new tokens

    def longest(self, sequence: Tokens) -> np.ndarray:
        """The path of the longest prefix that is already numbered."""
        at = bisect_left(self.ordered, sequence)
        neighbours = self.ordered[max(0, at - 1) : at + 1]
        return max((self.paths[n][: shared_length(n, sequence)] for n in neighbours), key=len)

    def add(self, sequence: Tokens, first: int = 0) -> np.ndarray:
        """The sequence's path. New tokens are numbered in order, from `first`."""
        if sequence not in self.paths:
            path = self.longest(sequence)
            if new := sequence[len(path) :]:
                path = np.concatenate([path, first + self.count + np.arange(len(new))])
                self.segments.append(Segment(new, path))
                self.count += len(new)
            self.paths[sequence] = path
            self.ordered.insert(bisect_left(self.ordered, sequence), sequence)
        return self.paths[sequence]
