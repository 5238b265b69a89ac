"""Scores of logits that already exist, as an autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlkern.head.opaque import opaque
from rlkern.kernels import head
from rlkern.kernels.head import streaming
from rlkern.kernels.head.contract import ENTROPY, LOGPROB, Transform
from rlkern.kernels.tensors import large_empty, score_dtype


@opaque(lambda logits, ids, *_: logits.new_empty(ids.shape[0], 5, dtype=score_dtype(logits.dtype)))
def logit_stats(logits: Tensor, targets: Tensor, scale: float, backend: str) -> Tensor:
    streams = backend == "auto" and streaming.chosen(logits.device, logits.dtype, logits.shape[-1])
    rows: Any = head.select_rows("triton" if streams else backend, logits.device, logits.dtype)
    picked = None if streams else streaming.target_logits(logits, targets)
    return rows.score(logits, targets, picked, Transform(0.0, scale))


@opaque(lambda logits, *_: logits.new_empty(logits.shape))
def logit_gradient(
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor,
    scale: float,
    backend: str,
) -> Tensor:
    rows = head.select_rows(backend, logits.device, logits.dtype)
    out, transform = large_empty(logits, logits.shape, logits.dtype), Transform(0.0, scale)
    picked, grads = streaming.target_logits(logits, targets), (logprob_grad, entropy_grad)
    rows.gradient(logits, targets, picked, transform, stats, *grads, out.flatten(0, -2))
    return out


class LogitScores(torch.autograd.Function):
    """Log-probs and entropy of softmax(scale * logits). A target that is no id skips its row."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, scale: float, backend: str
    ) -> tuple[Tensor, Tensor]:
        flat = targets.flatten().contiguous()
        stats = logit_stats(logits, flat, scale, backend)
        if ctx.needs_input_grad[0]:  # a copy, since the caller may change its own
            ctx.save_for_backward(logits, flat.clone(), stats)
        ctx.scale, ctx.backend = scale, backend
        columns = stats.view(*targets.shape, 5)
        return columns[..., LOGPROB].clone(), columns[..., ENTROPY].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> Any:
        logits, targets, stats = ctx.saved_tensors
        grads = logprob_grad.flatten(), entropy_grad.flatten()
        grad = logit_gradient(logits, targets, stats, *grads, ctx.scale, ctx.backend)
        return grad, None, None, None
