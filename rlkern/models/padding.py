"""Rows of token ids, or of a number for each token, as a padded batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A copy that does not wait for the device."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def pad(
    rows: Sequence[Sequence[float]],
    device: torch.device,
    *,
    left: bool = False,
    value: int = 0,
    dtype: type = np.int64,
) -> tuple[Tensor, Tensor]:
    """Values and their mask. The mask comes from lengths, so a pad id may also be a real token."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1].copy() if left else mask
    values: np.ndarray = np.full(mask.shape, value, dtype)
    values[mask] = np.concatenate([np.array(row, dtype) for row in rows])
    return torch.from_numpy(values).to(device, non_blocking=True), torch.from_numpy(mask).to(
        device, non_blocking=True
    )
