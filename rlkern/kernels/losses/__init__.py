"""The objectives' terms and the advantages. `rlkern.objectives` is their contract and reference."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.kernels import backends
from rlkern.objectives import advantages, policy, preference


class LossKernels(NamedTuple):
    token_terms: Callable[..., policy.TokenTerms]
    pair_terms: Callable[..., preference.PairTerms]
    advantages: Callable[..., Tensor]
    t2t_advantages: Callable[..., tuple[Tensor, Tensor]]


_REFERENCE = LossKernels(
    policy.token_terms, preference.pair_terms, advantages.advantages, advantages.t2t_advantages
)


@cache
def _triton() -> LossKernels:
    from rlkern.kernels.losses.triton_advantages import advantages, t2t_advantages
    from rlkern.kernels.losses.triton_policy import token_terms
    from rlkern.kernels.losses.triton_preference import pair_terms

    return LossKernels(token_terms, pair_terms, advantages, t2t_advantages)


def select(backend: str, device: torch.device, dtype: torch.dtype) -> LossKernels:
    """torch.compile gets the reference, which it can fuse."""
    if torch.compiler.is_compiling():
        return _REFERENCE
    return _triton() if backends.choose(backend, device, dtype) in backends.TRITON else _REFERENCE
