"""The packed DeBERTa encoder's `attend` and `add_norm`. `reference` gives the formulas."""

from types import ModuleType

import torch

from rlkern.kernels import backends
from rlkern.kernels.deberta import reference


def select(backend: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    if backends.choose(backend, device, dtype) not in backends.TRITON:
        return reference
    from rlkern.kernels.deberta import triton

    return triton
