"""Logits of a few ids a token, and their gradients: `dots` and `bag_sums`."""

from types import ModuleType

import torch

from rlkern.kernels import backends
from rlkern.kernels.support import reference


def select(backend: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    if backends.choose(backend, device, dtype) not in backends.TRITON:
        return reference
    from rlkern.kernels.support import triton

    return triton
