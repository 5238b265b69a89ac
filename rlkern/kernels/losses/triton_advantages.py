"""T2T shaping and group advantages in one launch, for B rollouts with group ids in any order.

    r = finished * (right + alpha * s * (1 - right - pass rate))
    A = (r - group mean) / (group sample std + 1e-4)

A program per rollout scans all B ids, so nothing is sorted and no program waits for another.
That is B^2 reads, all from cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.triton_launch import REGISTERS, launch
from rlkern.objectives.advantages import STD_EPSILON
from rlkern.objectives.settings import Shaping


@triton.jit
def _right(batch: tl.tuple, at: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    values, lengths, finished, _min_length, max_length, _alpha = batch
    correct = tl.load(values + at, mask=mask, other=0).to(tl.float32)
    if finished is None:
        done = tl.load(lengths + at, mask=mask, other=0).to(tl.float32) < max_length
    else:
        done = tl.load(finished + at, mask=mask, other=0).to(tl.float32) != 0
    right = tl.where(done, correct, 0.0)
    return tl.where((correct == 0) | (correct == 1), right, float("nan")), done.to(tl.float32)


@triton.jit
def _reward(batch: tl.tuple, at: tl.tensor, mask: tl.tensor, rate: tl.tensor) -> tl.tensor:
    values, lengths, _finished, min_length, max_length, alpha = batch
    if lengths is None:
        reward = tl.load(values + at, mask=mask, other=0).to(tl.float32)
    else:
        right, done = _right(batch, at, mask)
        length = tl.load(lengths + at, mask=mask, other=0).to(tl.float32)
        length = (length - min_length) / (max_length - min_length)
        length = tl.minimum(tl.maximum(length, 0.0), 1.0)
        reward = done * (right + alpha * length * (1.0 - right - rate))
    return reward


@triton.jit(do_not_specialize=["count"])
def advantages_kernel(
    values: tl.tensor,
    lengths: tl.tensor,
    finished: tl.tensor,
    group_ids: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    min_length: tl.tensor,
    max_length: tl.tensor,
    alpha: tl.tensor,
    epsilon: tl.tensor,
    BY_STD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, batch = tl.program_id(0), (values, lengths, finished, min_length, max_length, alpha)
    group = tl.load(group_ids + index)
    size, rate, row_reward, centred, squares = 0.0, 0.0, 0.0, 0.0, 0.0
    # Four scans: size and pass rate, this rollout's reward, the mean, the variance.
    for scan in tl.static_range(4):
        total = 0.0
        start = 0
        while start < count:
            at = start + tl.arange(0, BLOCK)
            member = (at < count) & (tl.load(group_ids + at, mask=at < count, other=0) == group)
            if scan == 0:
                size += tl.sum(member.to(tl.float32), 0)
                if lengths is not None:
                    total += tl.sum(_right(batch, at, member)[0], 0)
            else:
                reward = _reward(batch, at, member, rate)
                if scan == 1:
                    term = tl.where(at == index, reward, 0.0)
                elif scan == 2:
                    term = row_reward - reward  # exactly 0 when all are equal; r - mean(r) is not
                else:
                    term = (reward - row_reward + centred) * (reward - row_reward + centred)
                total += tl.sum(tl.where(member, term, 0.0), 0)
            start += BLOCK
        if scan == 0:
            rate = total / size
        elif scan == 1:
            row_reward = total
        elif scan == 2:
            centred = total / size
        else:
            squares = total
    if BY_STD:
        centred /= tl.sqrt(squares / tl.maximum(size - 1.0, 1.0)) + epsilon
    tl.store(out + index, row_reward)
    tl.store(out + count + index, centred)


def _run(
    inputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor], shaping: Shaping, by_std: bool
) -> tuple[Tensor, Tensor]:
    count = len(inputs[0])
    out = torch.empty(2, count, dtype=torch.float32, device=inputs[0].device)
    numbers = map(float, (shaping.min_length, shaping.max_length, shaping.alpha, STD_EPSILON))
    # Without contraction, every scan rounds a reward the same way, so equal ones cancel exactly.
    options = {"BY_STD": by_std, "BLOCK": 512, "num_warps": 4, "enable_fp_fusion": False}
    options["maxnreg"] = REGISTERS
    launch(advantages_kernel, count, *inputs, out, count, *numbers, **options)
    return out[0], out[1]


def advantages(rewards: Tensor, group_ids: Tensor, *, by_std: bool) -> Tensor:
    return _run((rewards, None, None, group_ids), Shaping(1), by_std)[1]


def t2t_advantages(
    correct: Tensor,
    lengths: Tensor,
    finished: Tensor | None,
    group_ids: Tensor,
    shaping: Shaping,
    *,
    by_std: bool,
) -> tuple[Tensor, Tensor]:
    return _run((correct, lengths, finished, group_ids), shaping, by_std)
