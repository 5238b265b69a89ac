"""Lays tokenised pairs end to end, with the attention kernel's work lists, in one buffer."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkern.kernels.deberta.reference import TILE, Packing, tiles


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
        most_tiles = self.tokens // TILE + self.sequences
        return [*[self.tokens] * 3, self.sequences, 5 * most_tiles, 5 * self.sequences]


class Packed(NamedTuple):
    ids: Tensor
    types: Tensor
    positions: Tensor
    starts: Tensor
    packing: Packing


def pack(batch: Sequence[Encoded], capacity: Capacity) -> Tensor:
    """One int64 buffer, so that a batch takes one copy to the device."""
    lengths = list(map(Encoded.length, batch))
    starts, rows = np.cumsum(lengths) - lengths, np.arange(len(batch))
    # The fastest ways from Python's integers, where the host would otherwise keep a GPU waiting.
    ids = np.frombuffer(b"".join(struct.pack(f"{len(e.ids)}q", *e.ids) for e in batch), np.int64)
    types = np.frombuffer(b"".join(bytes(e.types or len(e.ids)) for e in batch), np.uint8)
    positions = np.arange(len(ids)) - starts.repeat(lengths)
    first_tiles = np.stack(np.broadcast_arrays(rows, 1, 0, starts, lengths), 1)
    buffer, sizes = np.zeros(sum(capacity.sizes()), np.int64), capacity.sizes()
    parts: list[np.ndarray] = [ids, types, positions, starts, tiles(lengths), first_tiles]
    for part, at in zip(parts, accumulate(sizes[:-1], initial=0), strict=True):
        buffer[at : at + part.size] = part.ravel()
    return torch.from_numpy(buffer)


def unpack(buffer: Tensor, capacity: Capacity, lengths: Sequence[int]) -> Packed:
    ids, types, positions, starts, all_tiles, first_tiles = buffer.split(capacity.sizes())
    packing = Packing(lengths, all_tiles.view(-1, 5), first_tiles.view(-1, 5))
    return Packed(ids, types, positions, starts, packing)
