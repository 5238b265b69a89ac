"""The kernels of the packed DeBERTa encoder, in PyTorch.

Disentangled attention, for query i and key j of one sequence, with q and Pq already scaled:

    score = q_i . k_j + q_i . Pk[j - i] + k_j . Pq[i - j]

Sequences lie end to end with no padding. Those of equal length go through together.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention

TILE = 32  # queries and keys in a block of the Triton kernel


class Positions(NamedTuple):
    """One layer's position projections, [heads, 2 R + 1, D], with distance 0 in the middle."""

    keys: Tensor
    queries: Tensor


class Packing(NamedTuple):
    """Where the sequences are. `tiles` and `first_tiles` are the Triton kernel's work lists."""

    lengths: Sequence[int]
    tiles: Tensor
    first_tiles: Tensor


def tiles(lengths: Sequence[int]) -> np.ndarray:
    """A tile is: its first query's row, its queries, that query's position, and its keys."""
    sizes = np.array(lengths, np.int64)
    row, number = np.nonzero(np.arange(0, sizes.max(), TILE) < sizes[:, None])
    start, length, at = (sizes.cumsum() - sizes)[row], sizes[row], number * TILE
    return np.stack([start + at, np.minimum(TILE, length - at), at, start, length], 1)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


def add_norm(residual: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """LayerNorm(residual + update), in fp32 and in the dtype of `update`, which is used up."""
    out = layer_norm(update.float().add_(residual), residual.shape[1:], *norm)
    return out, out.to(update.dtype)


def _relative(rows: Tensor, table: Tensor, width: int) -> Tensor:
    """[heads, n, L, width]: rows[h, s, a] . table[h, b - a]."""
    (heads, count, length, depth), middle = rows.shape, table.shape[1] // 2
    window = table[:, middle - length + 1 : middle + width]
    dots = torch.bmm(rows.reshape(heads, -1, depth), window.mT)
    span = window.shape[1]
    # Each row starts one column further left than the one above, so a stride does the gather.
    strides = (count * length * span, length * span, span - 1, 1)
    return dots.as_strided((heads, count, length, width), strides, length - 1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, positions: Positions, packing: Packing, *, first_only: bool
) -> Tensor:
    """k and v are [T, heads, D]. q is too, or has one row a sequence with `first_only`."""
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    q_start = k_start = 0
    for length, same in groupby(packing.lengths):
        queries, left = 1 if first_only else length, len(list(same))
        while left:
            count = min(left, max(1, 32768 // (length * queries)))  # the bias stays in cache
            q_rows = slice(q_start, q_start + count * queries)
            k_rows = slice(k_start, k_start + count * length)
            q_part, k_part, v_part, out_part = (
                tensor[rows].unflatten(0, (count, -1)).permute(2, 0, 1, 3)
                for tensor, rows in ((q, q_rows), (k, k_rows), (v, k_rows), (out, q_rows))
            )
            bias = _relative(q_part, positions.keys, length).contiguous()
            bias += _relative(k_part, positions.queries, queries).mT
            out_part.copy_(scaled_dot_product_attention(q_part, k_part, v_part, bias, scale=1.0))
            q_start, k_start, left = q_rows.stop, k_rows.stop, left - count
    return out
