"""Rows of token ids as a padded batch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, *, left: bool = False, value: int = 0
) -> tuple[Tensor, Tensor]:
    """Ids and their mask. The mask comes from lengths, so a pad id may also be a real token."""
    width = max(map(len, rows))
    padded = [([value] * (width - len(row)), row) for row in rows]
    ids = [[*filler, *row] if left else [*row, *filler] for filler, row in padded]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor(ids, device=device), (mask.flip(1) if left else mask).to(device)
