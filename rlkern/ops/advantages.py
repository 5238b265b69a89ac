"""Advantages for a whole rollout batch. Nothing here syncs with a GPU."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.head.checks import Fault, can_read, check_tensor, mask_faults, read_checked
from rlkern.kernels import losses
from rlkern.objectives.advantages import scale_by_batch, t2t_rewards
from rlkern.objectives.settings import SCALES, Shaping
from rlkern.options import InputError, check_choice

Values = Tensor | Sequence[float]
GroupIds = Tensor | Sequence[Hashable]


class ShapedRewards(NamedTuple):
    rewards: Tensor
    advantages: Tensor


def as_vector(
    name: str, values: Values, like: Tensor | None = None, *, kind: str = "any"
) -> Tensor:
    """One value a rollout. A list goes to the device of `like`; a tensor must be there."""
    device = None if like is None else like.device
    if not isinstance(values, Tensor):
        try:
            values = torch.as_tensor(values).to(device, non_blocking=True)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of numbers: {error}") from None
    shapes = [] if like is None else [like.shape[:1]]
    check_tensor(name, values, *shapes, device=device, kind=kind)
    if values.dim() != 1:
        raise InputError(f"{name} must have one dimension, not shape {list(values.shape)}")
    return values.detach().contiguous()


def _group_ids(ids: GroupIds, like: Tensor) -> Tensor:
    if not isinstance(ids, Tensor):
        if any(isinstance(key, Tensor) for key in ids):  # equal tensors do not hash alike
            raise TypeError("group_ids must be one tensor, or a list of strings or numbers")
        numbers: dict[Hashable, int] = {}
        ids = torch.tensor([numbers.setdefault(key, len(numbers)) for key in ids], dtype=torch.long)
        ids = ids.to(like.device, non_blocking=True)
    return as_vector("group_ids", ids, like, kind="integer")


def group_advantages(
    rewards: Values, group_ids: GroupIds, *, scale: str = "group", backend: str = "auto"
) -> Tensor:
    """(reward - group mean) / (sample std + 1e-4), with the std of the "group", "batch" or "none".

    `group_ids` holds integers or, as a list, any hashable labels, in any order. A group whose
    rewards are all equal gets exactly 0.
    """
    check_choice("scale", scale, SCALES)
    values = as_vector("rewards", rewards)
    ids = _group_ids(group_ids, values)
    if can_read(values):
        read_checked([Fault(~values.isfinite(), values, "rewards", "must be finite")])
    formulas = losses.select(backend, values.device, values.dtype)
    centred = formulas.advantages(values, ids, by_std=scale == "group")
    return scale_by_batch(centred, values) if scale == "batch" else centred


def t2t_advantages(
    correct: Values,
    lengths: Values,
    group_ids: GroupIds,
    *,
    max_length: int,
    min_length: int = 0,
    alpha: float = 0.2,
    finished: Values | None = None,
    scale: str = "group",
    ablation: str | None = None,
    backend: str = "auto",
) -> ShapedRewards:
    """T2T rewards and their group advantages.

    With pass rate p and length s scaled to [0, 1], a right answer earns 1 - alpha s p and a wrong
    one alpha s (1 - p). One that is not `finished` (by default, that reached `max_length`) counts
    as wrong and earns 0. `ablation` is "no-thinning", "no-thickening" or "no-pass-rate".
    """
    check_choice("scale", scale, SCALES)
    shaping = Shaping(max_length, min_length, alpha, ablation)
    right = as_vector("correct", correct)
    sizes = as_vector("lengths", lengths, right)
    done = None if finished is None else as_vector("finished", finished, right)
    ids = _group_ids(group_ids, right)
    if can_read(right):
        read_checked(
            [
                *mask_faults("correct", right),
                Fault(~(sizes >= 0), sizes, "lengths", "must be at least 0"),
                *([] if done is None else mask_faults("finished", done)),
            ]
        )
    formulas = losses.select(backend, right.device, right.dtype)
    if ablation:
        rewards = t2t_rewards(right, sizes, done, ids, shaping)
        centred = formulas.advantages(rewards, ids, by_std=scale == "group")
    else:
        rewards, centred = formulas.t2t_advantages(
            right, sizes, done, ids, shaping, by_std=scale == "group"
        )
    return ShapedRewards(rewards, scale_by_batch(centred, rewards) if scale == "batch" else centred)
