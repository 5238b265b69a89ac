"""The row kernels in plain PyTorch, for any device and for float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rlkern.kernels.head.contract import TOTAL, Transform
from rlkern.kernels.tensors import slab_rows


def _slabs(logits: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    start = 0
    for matrix in logits if logits.dim() == 3 else [logits]:
        for slab in matrix.split(slab_rows(logits.shape[-1], logits.device)):
            yield slice(start, start + len(slab)), slab.to(dtype, copy=True)
            start += len(slab)


def _place_targets(logits: Tensor, targets: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    """Writes `picked` into the rows. Returns the target columns and which rows have one."""
    column = targets.clamp(0, logits.shape[1] - 1)[:, None]
    logits.scatter_(1, column, picked[:, None])
    return column, column == targets[:, None]


def _exponents(level: Tensor, shift: Tensor, transform: Transform) -> Tensor:
    # The floor turns -inf into a number whose product with its exponential is 0.
    return ((level - shift) * transform.outer).clamp_(min=-1e4)


def _with_slope(values: Tensor, logits: Tensor, transform: Transform) -> Tensor:
    return values / torch.cosh(logits * transform.inner).square() if transform.inner else values


def score(
    logits: Tensor,
    targets: Tensor,
    picked: Tensor,
    transform: Transform,
    *,
    exponentiate: bool = False,
) -> Tensor:
    stats = picked.new_empty(len(targets), 5)
    blank = torch.zeros_like(stats[:1])
    blank[:, TOTAL] = 1
    for rows, z in _slabs(logits, picked.dtype):
        column, valid = _place_targets(z, targets[rows], picked[rows])
        level = transform.level(z)
        shift = level.amax(1, keepdim=True)
        gap = (level.gather(1, column) - shift) * transform.outer
        exponents = _exponents(level, shift, transform)
        e = exponents.exp()
        weighted = (e * exponents).sum(1, keepdim=True)
        rest = e.scatter_(1, column, 0).sum(1, keepdim=True)
        total = rest + gap.exp()
        log_total = torch.where(gap == 0, rest.log1p(), total.log())
        mean = weighted / total
        if exponentiate:
            e = _with_slope(e.scatter_(1, column, -rest), z, transform).where(valid, 0)
            logits[rows], at_target = e, e.gather(1, column)
            total = total * torch.where(
                at_target < -1e-30, at_target.to(logits.dtype) / at_target, 1
            )
        row_stats = torch.cat([gap - log_total, log_total - mean, shift, total, mean], 1)
        stats[rows] = row_stats.where(valid, blank)
    return stats


def gradient(
    logits: Tensor,
    targets: Tensor,
    picked: Tensor,
    transform: Transform,
    stats: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor,
    out: Tensor,
) -> None:
    for rows, z in _slabs(logits, picked.dtype):
        column, valid = _place_targets(z, targets[rows], picked[rows])
        logprob, _, shift, total, mean = stats[rows].split(1, 1)
        exponents = _exponents(transform.level(z), shift, transform)
        probs = exponents.exp() / total
        of_entropy = probs * (mean - exponents)
        of_logprob = probs.neg_().scatter_(1, column, -logprob.expm1())
        grad = of_logprob * logprob_grad[rows, None] + of_entropy * entropy_grad[rows, None]
        out[rows] = _with_slope(grad * transform.gain, z, transform).where(valid, 0)
