"""The kernels of a decoding step, in PyTorch: a product of few rows, and attention over a cache.

The cache is a pool of one-token slots, and each row lists its own in a table. So rows share a
prompt's slots, and a row joins or leaves a batch with no copy.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

__all__ = ["KeyValues", "Rows", "attend", "linear"]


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
    slots: Tensor  # table[lines, positions]


def attend(q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scale: float) -> Tensor:
    """Stores each row's new k and v, and attends over its tokens. q is [rows, heads, D]."""
    cache.write(rows.slots, k, v)
    seen = torch.arange(rows.table.shape[1], device=q.device) <= rows.positions[:, None]
    # A slot that is not written yet may hold NaN, which no mask removes.
    slots = rows.table[rows.lines].where(seen, rows.slots[:, None])
    keys, values = (pool[slots].transpose(1, 2) for pool in cache)
    grouped = q.to(keys.dtype).unflatten(1, (keys.shape[1], -1))
    out = scaled_dot_product_attention(grouped, keys, values, seen[:, None, None], scale=scale)
    return out.flatten(1, 2)
