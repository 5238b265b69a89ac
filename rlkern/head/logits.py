"""Scores of logits that already exist, as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlkern.head.opaque import opaque
from rlkern.kernels import head
from rlkern.kernels.head.contract import ENTROPY, LOGPROB, Transform
from rlkern.kernels.tensors import large_empty, score_dtype


@opaque(lambda logits, targets, picked, *_: picked.new_empty(targets.shape[0], 5))
def logit_stats(
    logits: Tensor, targets: Tensor, picked: Tensor, scale: float, backend: str
) -> Tensor:
    rows = head.select_rows(backend, logits.device, logits.dtype)
    return rows.score(logits, targets, picked, Transform(0.0, scale))


@opaque(lambda logits, *_: logits.new_empty(logits.shape))
def logit_gradient(
    logits: Tensor,
    targets: Tensor,
    picked: Tensor,
    stats: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor,
    scale: float,
    backend: str,
) -> Tensor:
    rows = head.select_rows(backend, logits.device, logits.dtype)
    out, transform = large_empty(logits, logits.shape, logits.dtype), Transform(0.0, scale)
    grads = logprob_grad, entropy_grad
    rows.gradient(logits, targets, picked, transform, stats, *grads, out.flatten(0, -2))
    return out


class LogitScores(torch.autograd.Function):
    """Log-probs and entropy of softmax(scale * logits). A negative target skips its row."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, scale: float, backend: str
    ) -> tuple[Tensor, Tensor]:
        ids = targets.clamp(0, logits.shape[-1] - 1)[..., None]
        picked = logits.gather(-1, ids).flatten().to(score_dtype(logits.dtype)).contiguous()
        flat = targets.flatten().contiguous()
        stats = logit_stats(logits, flat, picked, scale, backend)
        ctx.save_for_backward(logits, flat, picked, stats)
        ctx.scale, ctx.backend = scale, backend
        columns = stats.view(*targets.shape, 5)
        return columns[..., LOGPROB].clone(), columns[..., ENTROPY].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> Any:
        logits, targets, picked, stats = ctx.saved_tensors
        grads = logprob_grad.flatten(), entropy_grad.flatten()
        grad = logit_gradient(logits, targets, picked, stats, *grads, ctx.scale, ctx.backend)
        return grad, None, None, None
