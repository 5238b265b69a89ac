"""A decoding step's `attend` over a paged cache, and its `linear`. `reference` defines both."""

from typing import Any

import torch

from rlkern.kernels import backends
from rlkern.kernels.attention import reference


def select(backend: str, device: torch.device, dtype: torch.dtype) -> Any:
    name = backends.choose(backend, device, dtype)
    if name in backends.TRITON:
        from rlkern.kernels.attention import triton

        return triton
    if name == "cpu":
        from rlkern.kernels.attention import cpu

        return cpu
    return reference
