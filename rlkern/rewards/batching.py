"""Runs a model over rows of token ids, in batches of similar lengths."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_BATCH_TOKENS = 2048


@torch.no_grad()
def map_rows(function: Callable[[list[list[int]]], Tensor], rows: Sequence[list[int]]) -> Tensor:
    """`function`'s result for each of one or more rows, in their order, on the CPU."""
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    results, done = [], 0
    while done < len(rows):
        batch = order[done : done + max(1, _BATCH_TOKENS // len(rows[order[done]]))]
        results.append(function([rows[i] for i in batch]).cpu())
        done += len(batch)
    return torch.cat(results)[torch.tensor(order).argsort()]
