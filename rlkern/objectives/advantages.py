"""Group advantages and T2T reward shaping. Group ids are any integers, in any order."""

import torch
from torch import Tensor

from rlkern.objectives.settings import Shaping

STD_EPSILON = 1e-4


class _Groups:
    """Sums over each row's group, deterministically and without a host sync."""

    def __init__(self, ids: Tensor) -> None:
        ordered, order = ids.sort(stable=True)
        self.leader = order[torch.searchsorted(ordered, ids)]
        self.size = self.sum(torch.ones_like(order))

    def sum(self, values: Tensor) -> Tensor:
        sums = torch.zeros_like(values)
        # Each device has a different one of these two that adds in a fixed order.
        if values.is_cuda:
            return sums.index_put((self.leader,), values, accumulate=True)[self.leader]
        return sums.index_add(0, self.leader, values)[self.leader]


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def advantages(rewards: Tensor, group_ids: Tensor, *, by_std: bool) -> Tensor:
    """r - mean, over the group's sample std + 1e-4 if `by_std`."""
    groups, rewards = _Groups(group_ids), _widened(rewards)
    # Differences from one member are exactly 0 when all are equal; r - mean(r) is not.
    offsets = rewards - rewards[groups.leader]
    centred = offsets - groups.sum(offsets) / groups.size
    if not by_std:
        return centred
    variance = groups.sum(centred.square()) / (groups.size - 1).clamp(min=1)
    return centred / (variance.sqrt() + STD_EPSILON)


def scale_by_batch(centred: Tensor, rewards: Tensor) -> Tensor:
    return centred / (_widened(rewards).std() + STD_EPSILON) if len(rewards) > 1 else centred


def t2t_rewards(
    correct: Tensor, lengths: Tensor, finished: Tensor | None, group_ids: Tensor, shaping: Shaping
) -> Tensor:
    """1 - alpha s p if right, alpha s (1 - p) if wrong, and 0 if unfinished."""
    groups, correct = _Groups(group_ids), _widened(correct)
    lengths = lengths.to(correct.dtype)
    finished = lengths < shaping.max_length if finished is None else finished.bool()
    # NaN marks a value that is neither 0 nor 1, since a GPU cannot raise without a sync.
    right = torch.where((correct == 0) | (correct == 1), correct * finished, torch.nan)
    rate = groups.sum(right) / groups.size
    span = shaping.max_length - shaping.min_length
    length = ((lengths - shaping.min_length) / span).clamp(0, 1)
    pull = 1 - 2 * right if shaping.ablation == "no-pass-rate" else 1 - right - rate
    if shaping.ablation == "no-thinning":
        pull = pull.clamp(min=0)
    elif shaping.ablation == "no-thickening":
        pull = pull.clamp(max=0)
    return finished * (right + shaping.alpha * length * pull)


def t2t_advantages(
    correct: Tensor,
    lengths: Tensor,
    finished: Tensor | None,
    group_ids: Tensor,
    shaping: Shaping,
    *,
    by_std: bool,
) -> tuple[Tensor, Tensor]:
    rewards = t2t_rewards(correct, lengths, finished, group_ids, shaping)
    return rewards, advantages(rewards, group_ids, by_std=by_std)
