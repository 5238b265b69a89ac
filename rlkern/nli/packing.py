"""Lays tokenised pairs end to end, with the attention kernel's work lists, in one buffer."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.kernels.deberta.reference import TILE, Packing


class Encoded(NamedTuple):
    place: int  # of the pair in the caller's lists
    ids: list[int]
    types: list[int] | None
    cut: bool

    def length(self) -> int:
        return len(self.ids)


class Capacity(NamedTuple):
    """The room in a buffer. What a batch does not use is zero, which the kernels skip."""

    tokens: int
    sequences: int

    @staticmethod
    def of(batch: Sequence[Encoded]) -> "Capacity":
        return Capacity(sum(map(Encoded.length, batch)), len(batch))

    def sizes(self) -> list[int]:
        tiles = self.tokens // TILE + self.sequences
        return [*[self.tokens] * 3, self.sequences, 5 * tiles, 5 * self.sequences]


class Packed(NamedTuple):
    ids: Tensor
    types: Tensor
    positions: Tensor
    starts: Tensor
    packing: Packing


def pack(batch: Sequence[Encoded], capacity: Capacity) -> Tensor:
    """One int64 buffer, so that a batch takes one copy to the device."""
    starts = [0, *accumulate(map(Encoded.length, batch))][:-1]
    ids, types, positions, tiles, first_tiles = (array("q") for _ in range(5))
    for row, (encoded, start) in enumerate(zip(batch, starts, strict=True)):
        length = len(encoded.ids)
        ids.extend(encoded.ids)
        types.extend(encoded.types or [0] * length)
        positions.extend(range(length))
        # A tile is: its first query's row, its queries, that query's position, and its keys.
        for at in range(0, length, TILE):
            tiles.extend((start + at, min(TILE, length - at), at, start, length))
        first_tiles.extend((row, 1, 0, start, length))
    buffer = array("q")
    parts = (ids, types, positions, array("q", starts), tiles, first_tiles)
    for part, size in zip(parts, capacity.sizes(), strict=True):
        buffer.extend(part)
        buffer.frombytes(bytes(8 * (size - len(part))))
    return torch.frombuffer(buffer, dtype=torch.int64)


def unpack(buffer: Tensor, capacity: Capacity, lengths: Sequence[int]) -> Packed:
    ids, types, positions, starts, tiles, first_tiles = buffer.split(capacity.sizes())
    packing = Packing(lengths, tiles.view(-1, 5), first_tiles.view(-1, 5))
    return Packed(ids, types, positions, starts, packing)
