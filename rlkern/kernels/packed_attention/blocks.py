"""Cuts a layout into blocks of queries, with their masks, once for all layers and for backward.

On a CPU, short blocks run in batches, since a call costs more than their arithmetic. The others
share one mask. So what is kept is linear in length.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkern.kernels.packed_attention.contract import Layout

_QUERIES = 256
# In scores times the floats of one token's queries: what a call costs, and the most in a batch.
_CALL, _BATCH = 2**19, 2**23


class _Block(NamedTuple):
    seen: int  # the keys that any of its queries sees
    size: int  # its queries
    key_end: int
    end: int


class Batch(NamedTuple):
    """Blocks that run in one call. Each is padded on the left with copies of its first token."""

    queries: Tensor | slice  # rows of q, block after block
    keys: Tensor | slice  # places in `Layout.keys`
    mask: Tensor  # additive, [blocks, 1, queries, keys]; a padding query sees nothing
    real: Tensor | slice = slice(None)  # the places in `queries` that are not padding

    def take(self, tensor: Tensor, rows: Tensor | slice) -> Tensor:
        """From [tokens, heads, ...] to [blocks, heads, rows, ...]."""
        taken = tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)
        return taken.view(len(self.mask), -1, *taken.shape[1:]).transpose(1, 2)

    def put(self, tensor: Tensor, values: Tensor) -> None:
        """The reverse of `take`, for the queries."""
        flat = values.transpose(1, 2).flatten(0, 1)
        if isinstance(self.queries, slice):
            tensor[self.queries] = flat
        else:
            tensor.index_copy_(0, self.queries[self.real], flat[self.real])


def batches(layout: Layout, window: int, q: Tensor) -> list[Batch]:
    return _batches(tuple(layout.spans()), window, q.shape[1] * q.shape[2], q.dtype, q.device)


@lru_cache(maxsize=4)  # a pass has a layout for each kind of layer
def _batches(
    spans: tuple[Any, ...], window: int, width: int, dtype: torch.dtype, device: torch.device
) -> list[Batch]:
    short: list[_Block] = []
    long: list[_Block] = []
    for (start, end), (key_start, key_end) in spans:
        # A block computes its masked corners too. On a CPU that costs more than more blocks do.
        small = device.type == "cpu" and (window or key_end - key_start) <= 2 * _QUERIES
        step = -(-_QUERIES // 4) if small else _QUERIES
        for first in range(start, end, step):
            size = min(step, end - first)
            last_key = key_end - (end - first - size)
            seen = min(last_key - key_start, size + window - 1 if window else last_key)
            (short if small else long).append(_Block(seen, size, last_key, first + size))
    # Blocks end on the diagonal, so each one's mask is the lower right corner of the largest.
    rows = max((block.size for block in short + long), default=0)
    columns = max((block.seen for block in short + long), default=0)
    hidden = torch.full((1, 1, rows, columns), -torch.inf, dtype=dtype, device=device)
    mask = hidden.triu(columns - rows + 1)
    if window:
        mask += hidden.tril_(columns - rows - window)
    return [_batch(group, mask) for group in _similar(short, width) + [[block] for block in long]]


def _similar(blocks: list[_Block], width: int) -> list[list[_Block]]:
    """Groups in which padding a block costs less than its own call would."""
    groups: list[list[_Block]] = []
    for block in sorted(blocks, key=lambda block: (block.size, block.seen), reverse=True):
        for group in reversed(groups[-8:]):  # a bound, so that the search is linear
            padded = group[0].seen * group[0].size * width
            cheap = padded - block.seen * block.size * width <= _CALL
            if block.seen <= group[0].seen and cheap and padded * len(group) < _BATCH:
                group.append(block)
                break
        else:
            groups.append([block])
    return groups


def _batch(blocks: list[_Block], mask: Tensor) -> Batch:
    """The first block is the largest."""
    seen, size, key_end, end = blocks[0]
    mask = mask[..., -size:, -seen:]
    if len(blocks) == 1:
        return Batch(slice(end - size, end), slice(key_end - seen, key_end), mask)
    seens, sizes, key_ends, ends = torch.tensor(blocks, device="cpu").T[..., None]
    rows, columns = torch.arange(-size, 0, device="cpu"), torch.arange(-seen, 0, device="cpu")
    real = rows >= -sizes
    mask = mask.where(real[:, None, :, None] & (columns >= -seens)[:, None, None], -torch.inf)
    queries, keys = ends + rows.maximum(-sizes), key_ends + columns.maximum(-seens)
    return Batch(queries.flatten(), keys.flatten(), mask, real.flatten().nonzero()[:, 0])
