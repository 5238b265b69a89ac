"""Policy-gradient losses on per-token log-probs. Per-token tensors are 0 where not scored."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.objectives.settings import PolicySettings

CISPO_CAP = 5.0


class PolicyBatch(NamedTuple):
    scored: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None
    weights: Tensor | None
    normalizer: Tensor | None


class TokenTerms(NamedTuple):
    loss: Tensor
    flags: Tensor  # [3, ...]: the k3 KL, and whether the lower or the upper clip applied


def _surrogate(
    logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, settings: PolicySettings
) -> tuple[Tensor, Tensor, Tensor]:
    """What multiplies the advantage, and where it is cut from below and from above."""
    never = torch.zeros_like(advantages, dtype=torch.bool)
    if settings.loss_type == "cispo":
        cap = CISPO_CAP if settings.epsilon_high is None else settings.epsilon_high
        ratio = log_ratio.detach().exp()
        return ratio.clamp(max=cap) * logprobs, never, (ratio > cap) & (advantages > 0)
    if settings.loss_type == "sapo":
        positive = torch.full_like(advantages, settings.sapo_temperature_pos)
        tau = positive.where(advantages > 0, settings.sapo_temperature_neg)
        # The gate is flat long before the clamp, which keeps 0 * inf out of the gradient.
        return torch.sigmoid(tau * log_ratio.clamp(max=80).expm1()) * 4 / tau, never, never
    # Clipping before exp keeps a clipped token's gradient at 0 even when its ratio overflows.
    low, high, dual = settings.log_bounds()
    bounded = torch.where(advantages < 0, log_ratio.clamp(low, dual), log_ratio.clamp(max=high))
    below, above = (log_ratio < low) & (advantages < 0), (log_ratio > high) & (advantages > 0)
    return bounded.exp(), below, above


def token_terms(logprobs: Tensor, batch: PolicyBatch, settings: PolicySettings) -> TokenTerms:
    """Each token's surrogate loss plus beta * KL."""
    log_ratio = logprobs - (logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs)
    if settings.by_sequence:
        lengths = batch.scored.sum(-1, keepdim=True).clamp(min=1)
        log_ratio = log_ratio.sum(-1, keepdim=True) / lengths
    surrogate, below, above = _surrogate(logprobs, log_ratio, batch.advantages, settings)
    loss = -batch.advantages * surrogate
    if batch.weights is not None:
        loss = loss * batch.weights
    kl = torch.zeros_like(logprobs)
    if batch.ref_logprobs is not None:
        gap = batch.ref_logprobs - logprobs
        kl = gap.expm1() - gap
        if settings.use_bias_correction_kl:
            kl = kl * log_ratio.exp()
        if settings.beta:
            loss = loss + settings.beta * kl
    return TokenTerms(loss, torch.stack([kl.detach(), below.to(kl.dtype), above.to(kl.dtype)]))


def policy_loss(
    logprobs: Tensor,
    entropy: Tensor | None,
    batch: PolicyBatch,
    settings: PolicySettings,
    terms: Callable[[Tensor, PolicyBatch, PolicySettings], TokenTerms] = token_terms,
) -> tuple[Tensor, dict[str, Tensor]]:
    losses, flags = terms(logprobs, batch, settings)
    if settings.entropy_coef and entropy is not None:
        losses = losses - settings.entropy_coef * entropy
    tokens = batch.scored.sum()
    some_tokens = tokens.clamp(min=1)
    if settings.loss_type in ("grpo", "sapo"):
        losses = losses.sum(-1) / batch.scored.sum(-1).clamp(min=1)
    total = losses.sum() / settings.max_length if settings.max_length else losses.sum()
    batch_count = max(len(logprobs), 1) if settings.counts_sequences else some_tokens
    loss = total / (batch_count if batch.normalizer is None else batch.normalizer)

    kl, low, high = flags.flatten(1).sum(1) / some_tokens
    metrics = {
        "clip_ratio/low_mean": low,
        "clip_ratio/high_mean": high,
        "clip_ratio/region_mean": low + high,
        "num_tokens": tokens,
    }
    if entropy is not None:
        metrics["entropy"] = entropy.detach().sum() / some_tokens
    if batch.ref_logprobs is not None:
        metrics["kl"] = kl
    return loss, metrics
