"""A decoding step's `attend` over a paged cache, and its `linear`. `reference` defines both.

The C++ back end also has an `rms_norm`.
"""

from collections.abc import Iterable
from typing import Any

import torch

from rlkern.kernels import backends
from rlkern.kernels.attention import reference
from rlkern.kernels.trials import verdict


def select(backend: str, device: torch.device, dtype: torch.dtype) -> Any:
    name = backends.choose(backend, device, dtype)
    if name in backends.TRITON:
        from rlkern.kernels.attention import triton

        return triton
    if name == "cpu" and dtype == torch.float32:
        from rlkern.kernels.attention import cpu

        return cpu
    return reference


def split_kernel(
    device: torch.device, dtype: torch.dtype, shapes: Iterable[tuple[Any, ...]]
) -> reference.Attend | str:
    """The Triton kernel that is split along the sequence, or why this device should not use it.

    `shapes` has a `trial.Shape` for each attention layer.
    """
    from rlkern.kernels.attention import trial, triton_split

    dtype_name, distinct = str(dtype).removeprefix("torch."), sorted(set(shapes))
    return verdict(trial.objection, device, dtype_name, distinct) or triton_split.attend
