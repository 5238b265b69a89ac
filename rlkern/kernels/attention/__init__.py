"""A decoding step's `attend` over a paged cache, and its `linear`. `reference` defines both."""

from functools import cache
from typing import Any

import torch

from rlkern.kernels import backends
from rlkern.kernels.attention import reference
from rlkern.kernels.attention.cpu import CpuDecoding

_cpu = cache(CpuDecoding)


def select(backend: str, device: torch.device, dtype: torch.dtype) -> Any:
    name = backends.choose(backend, device, dtype)
    if name in backends.TRITON:
        from rlkern.kernels.attention import triton

        return triton
    return _cpu() if name == "cpu" else reference
