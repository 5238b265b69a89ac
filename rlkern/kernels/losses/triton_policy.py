"""The clipped surrogate with KL, and its derivative, for N tokens in one launch.

    loss = -w A exp(clip(logp - old)) + beta (exp(ref - logp) - (ref - logp) - 1)

It reads up to five fp32 values a token and writes five.
"""

import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.triton_launch import WithDerivative, launch
from rlkern.kernels.triton_math import exp_remainder, expm1
from rlkern.objectives import policy


@triton.jit
def clipped_terms(
    logprob: tl.tensor,
    advantage: tl.tensor,
    weight: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    settings: tl.tuple,
) -> tuple[tl.tensor, ...]:
    """The loss, its derivative, and `TokenTerms.flags`. All are 0 where the inputs are."""
    low, high, dual, beta = settings
    old = logprob if old_logprobs is None else tl.load(old_logprobs + at, mask=mask, other=0.0)
    log_ratio = logprob - old
    below = (log_ratio < low) & (advantage < 0)
    ceiling = tl.where(advantage < 0, dual, high)
    above = log_ratio > ceiling
    loss = -advantage * tl.exp(tl.where(below, low, tl.where(above, ceiling, log_ratio))) * weight
    derivative = tl.where(below | above, 0.0, loss)
    kl = tl.zeros(logprob.shape, tl.float32)
    if ref_logprobs is not None:
        gap = tl.load(ref_logprobs + at, mask=mask, other=0.0) - logprob
        kl = exp_remainder(gap)
        if beta != 0:
            loss += beta * kl
            derivative -= beta * expm1(gap)
    return loss, derivative, kl, below.to(tl.float32), (above & (advantage > 0)).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def policy_kernel(
    logprobs: tl.tensor,
    advantages: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    dual: tl.tensor,
    beta: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    logprob = tl.load(logprobs + at, mask=mask, other=0.0)
    advantage = tl.load(advantages + at, mask=mask, other=0.0)
    weight = 1.0 if weights is None else tl.load(weights + at, mask=mask, other=0.0)
    terms = clipped_terms(
        logprob, advantage, weight, old_logprobs, ref_logprobs, at, mask, (low, high, dual, beta)
    )
    for i in tl.static_range(5):
        tl.store(out + i * count.to(tl.int64) + at, terms[i], mask=mask)


def token_terms(
    logprobs: Tensor, batch: policy.PolicyBatch, settings: policy.PolicySettings
) -> policy.TokenTerms:
    if not settings.has_kernel:
        return policy.token_terms(logprobs, batch, settings)
    out, count, block = logprobs.new_empty(5, *logprobs.shape), logprobs.numel(), 512
    given = (batch.advantages, batch.old_logprobs, batch.ref_logprobs, batch.weights)
    launch(
        policy_kernel,
        triton.cdiv(count, block),
        logprobs.detach().contiguous(),
        *(None if tensor is None else tensor.contiguous() for tensor in given),
        out,
        count,
        *settings.log_bounds(),
        float(settings.beta),
        BLOCK=block,
    )
    return policy.TokenTerms(WithDerivative.apply(logprobs, out[0], out[1]), out[2:])
