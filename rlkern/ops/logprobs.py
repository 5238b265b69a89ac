"""Per-token log-probs and entropy, from hidden states or from logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlkern import kernels
from rlkern.kernels.interface import ENTROPY, LOGPROB, Transform, score_dtype
from rlkern.ops import schedule
from rlkern.ops.call import prepare
from rlkern.ops.checks import IGNORE_INDEX, check_tokens, checker, scored_tokens, token_faults
from rlkern.options import check_number


class TokenScores(NamedTuple):
    """Both have the shape of `targets`, and are 0 where a token is not scored."""

    logprobs: Tensor
    entropy: Tensor | None


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    entropy: bool = False,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> TokenScores:
    """Differentiable log p(target) under softmax(hidden @ weight.T), without the full logits.

    `hidden` is [B, L, H] or [N, H], `weight` is [V, H], and `targets` is already shifted to line
    up with `hidden`. A token is scored where `mask` is true and its target is not -100.
    `bias`, `logit_scale`, `softcap` and `temperature` apply in that order. `memory_budget` is the
    most bytes of logits alive at a time.
    """
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend)
    inputs, call = prepare(hidden, weight, targets, mask, *head)
    logprobs, entropies = schedule.scores(inputs, call, entropy_grad=entropy)
    return TokenScores(logprobs, entropies if entropy else None)


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, transform: Transform, backend: str
    ) -> tuple[Tensor, Tensor]:
        ctx.kernels = kernels.select(backend, logits.device, logits.dtype).rows
        ctx.transform = transform
        ids = targets.clamp(0, logits.shape[-1] - 1)[..., None]
        picked = logits.gather(-1, ids).reshape(-1).to(score_dtype(logits.dtype))
        flat = targets.reshape(-1).contiguous()
        stats = ctx.kernels.score(logits, flat, picked, transform)
        ctx.save_for_backward(logits, flat, picked, stats)
        logprobs, entropy = (stats[:, i].clone().view(targets.shape) for i in (LOGPROB, ENTROPY))
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> Any:
        logits, targets, picked, stats = ctx.saved_tensors
        out = logits.new_empty(len(targets), logits.shape[-1])
        grads = logprob_grad.reshape(-1), entropy_grad.reshape(-1)
        ctx.kernels.gradient(logits, targets, picked, ctx.transform, stats, *grads, out)
        return out.view(logits.shape), None, None, None


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    entropy: bool = False,
    temperature: float = 1.0,
    backend: str = "auto",
) -> TokenScores:
    """`linear_logprobs` for logits that already exist, [B, L, V] or [N, V]. They are only read."""
    check_tokens("logits", logits, targets, mask)
    check_number("temperature", temperature, above=0)
    targets = targets.long()
    scored = scored_tokens(targets, mask)
    checker(mask, targets)(token_faults(targets, mask, scored, logits.shape[-1]))
    logprobs, entropies = _TokenScores.apply(
        logits if logits.stride(-1) == 1 else logits.contiguous(),
        targets.where(scored, IGNORE_INDEX),
        Transform.of(1.0, None, temperature),
        backend,
    )
    return TokenScores(logprobs, entropies if entropy else None)
