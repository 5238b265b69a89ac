"""Dtypes and allocation, as every operation needs them."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import torch
from torch import Tensor


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    cast = tensor.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if cast else tensor.dtype


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def slab_rows(row_size: int, device: torch.device) -> int:
    """Rows that a PyTorch kernel takes at a time, so that its fp32 temporaries stay small."""
    return max(1, (1 << 19 if device.type == "cpu" else 1 << 24) // row_size)


def large_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`new_empty` for buffers whose page faults would otherwise cost a CPU as much as a matmul."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu and tensor.nbytes >= 1 << 23:
        with suppress(ImportError):
            import_module("rlkern._cpu").prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def keep_freed_memory() -> None:
    """For a process that allocates the same buffers at every step."""
    with suppress(ImportError):
        import_module("rlkern._cpu").keep_freed_memory()
