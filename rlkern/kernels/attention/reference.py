"""The kernels of a decoding step, in PyTorch: a matmul of few rows, and attention over a cache.

The cache is a pool of one-token slots, and each row lists its slots in a table. So rows share a
prompt's slots, and a row joins or leaves a batch with no copy.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

__all__ = ["Attend", "KeyValues", "Rows", "Scoring", "attend", "linear"]
NAME = "PyTorch"


class KeyValues(NamedTuple):
    """One layer's pool. Each is [slots, key heads, D]."""

    keys: Tensor
    values: Tensor

    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.keys.index_copy_(0, slots, k.to(self.keys.dtype))
        self.values.index_copy_(0, slots, v.to(self.values.dtype))


class Rows(NamedTuple):
    table: Tensor  # [lines, width] int32: the slot of each position
    lines: Tensor  # each row's line of the table
    positions: Tensor  # of each row's new token


class Scoring(NamedTuple):
    """How a layer scores keys, and which of them a query sees. What a layer lacks is 0 or None."""

    scale: float
    window: int = 0  # it sees this many tokens, itself included
    chunk: int = 0  # it sees only its own chunk of this many tokens
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]: one more score in the softmax, which has no value


Attend = Callable[[Tensor, Tensor, Tensor, KeyValues, Rows, Scoring], Tensor]


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scoring: Scoring
) -> Tensor:
    """Stores each row's new k and v, and attends over its tokens. q is [rows, heads, D]."""
    newest = rows.table[rows.lines, rows.positions].long()
    cache.write(newest, k, v)
    places, positions = torch.arange(rows.table.shape[1], device=q.device), rows.positions[:, None]
    seen = places <= positions
    if scoring.window:
        seen &= places > positions - scoring.window
    if scoring.chunk:
        seen &= places // scoring.chunk == positions // scoring.chunk
    # A slot that is not written yet may hold NaN, which no mask removes.
    slots = rows.table[rows.lines].where(seen, newest[:, None])
    keys, values = (pool[slots].transpose(1, 2) for pool in cache)
    grouped = q.to(keys.dtype).unflatten(1, (keys.shape[1], -1))
    wide = torch.promote_types(keys.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        scores = scoring.scale * (grouped.to(wide) @ keys.to(wide).mT)
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~seen[:, None, None], -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(*grouped.shape[1:3], 1).expand(len(q), -1, -1, -1)
        scores = torch.cat([scores, sinks.to(wide)], 3)
    return (scores.softmax(3)[..., : len(places)].to(values.dtype) @ values).flatten(1, 2)
