"""Liger's conventions for labels, reference models and token counts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlkern.head.arguments import Arguments, prepare
from rlkern.head.checks import IGNORE_INDEX, check_tensor
from rlkern.kernels.head.gradients import Inputs
from rlkern.ops import linear_logprobs
from rlkern.options import InputError


def as_targets(labels: Tensor, ignore_index: int) -> Tensor:
    check_tensor("target", labels, kind="integer")
    return labels.long().where(labels != ignore_index, IGNORE_INDEX)


def prepared(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> tuple[Inputs, Arguments]:
    return prepare(hidden, weight, targets, mask, bias, 1.0, softcap, temperature, None, "auto")


@torch.no_grad()
def reference_logprobs(
    hidden: Tensor | None, weight: Tensor | None, targets: Tensor, **options: Any
) -> Tensor:
    if hidden is None or weight is None:
        raise InputError("use_ref_model is set, so ref_input and ref_weight are needed")
    return linear_logprobs(hidden, weight, targets, **options).logprobs


def token_count(mask: Tensor, given: Tensor | float | None) -> Tensor:
    """The mean count over ranks, since DDP averages the gradients."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    count = mask.sum().float() if given is None else torch.as_tensor(given, device=mask.device)
    if given is None and ranks > 1:
        dist.all_reduce(count)
    return (count / ranks).clamp(min=1)
