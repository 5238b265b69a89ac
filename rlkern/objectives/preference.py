"""Preference losses on per-token log-probs, [2P, L]: P chosen rows, then P rejected rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlkern.objectives.settings import PreferenceSettings


class PreferenceBatch(NamedTuple):
    scored: Tensor  # [2P, L]
    ref_logprobs: Tensor  # [2P, L] or [2P], 0 where nothing is scored
    margins: Tensor | None  # [P]
    weights: Tensor | None  # [P]
    normalizer: Tensor | None


class PairTerms(NamedTuple):
    loss: Tensor  # [P]
    rewards: Tensor  # [2, P]: beta times the chosen and the rejected log-ratio


def _halves(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (2, len(rows) // 2))


def _pair_loss(
    chosen: Tensor, rejected: Tensor, logit: Tensor, settings: PreferenceSettings
) -> Tensor:
    flip = settings.label_smoothing
    match settings.loss_type:
        case "sigmoid":
            return -(1 - flip) * logsigmoid(logit) - flip * logsigmoid(-logit)
        case "robust":
            return (flip * logsigmoid(-logit) - (1 - flip) * logsigmoid(logit)) / (1 - 2 * flip)
        case "hinge":
            return torch.relu(1 - logit)
        case "ipo":
            return ((logit - 0.5) / settings.beta).square()
        case "apo_zero":
            return torch.sigmoid(-chosen) + torch.sigmoid(rejected)
        case "exo_pair":
            won, lost = logsigmoid(logit), logsigmoid(-logit)
            return won.exp() * (won - math.log1p(-flip)) + lost.exp() * (lost - math.log(flip))
        case "nca_pair":
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "bco_pair":
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            return ((chosen - 0.5).square() + (rejected + 0.5).square()) / settings.beta**2
        case "discopop":
            gate = logit / settings.discopop_tau
            # One exponential, since exp(-logit) alone overflows where its gate is 0.
            return (logsigmoid(gate) - logit).exp() - torch.sigmoid(-gate) * logsigmoid(logit)
        case _:
            return torch.sigmoid(chosen) + torch.sigmoid(-logit)


def pair_terms(logprobs: Tensor, batch: PreferenceBatch, settings: PreferenceSettings) -> PairTerms:
    scored, ref = _halves(batch.scored), _halves(batch.ref_logprobs)
    lengths = scored.sum(-1).to(logprobs.dtype)
    if ref.dim() == 2:
        log_ratios = _halves(logprobs).sum(-1) - ref
    else:
        per_token = _halves(logprobs) - ref
        if settings.ld_alpha != 1:
            shared = scored.cumsum(-1) <= lengths.amin(0)[:, None]
            per_token = per_token.where(shared, settings.ld_alpha * per_token)
        log_ratios = per_token.sum(-1)
    if settings.length_normalize:
        log_ratios = log_ratios / lengths.clamp(min=1)
    chosen, rejected = rewards = settings.beta * log_ratios
    logit = chosen - rejected - settings.length_penalty * (lengths[0] - lengths[1])
    if batch.margins is not None:
        logit = logit - batch.margins
    return PairTerms(_pair_loss(chosen, rejected, logit, settings), rewards.detach())


def preference_loss(
    logprobs: Tensor,
    entropy: Tensor | None,
    batch: PreferenceBatch,
    settings: PreferenceSettings,
    terms: Callable[[Tensor, PreferenceBatch, PreferenceSettings], PairTerms] = pair_terms,
) -> tuple[Tensor, dict[str, Tensor]]:
    losses, (chosen, rejected) = terms(logprobs, batch, settings)
    lengths, sums = _halves(batch.scored).sum(-1), _halves(logprobs).sum(-1)
    if settings.sft_weight:
        # A mean within each pair, so that the term does not depend on how pairs are batched.
        losses = losses - settings.sft_weight * sums[0] / lengths[0].clamp(min=1)
    if batch.weights is not None:
        losses = losses * batch.weights
    present = lengths.sum(0) > 0
    count = max(len(losses), 1) if batch.normalizer is None else batch.normalizer
    loss = losses.where(present, 0).sum() / count

    per_pair = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": (chosen > rejected).to(chosen.dtype),
        "logps/chosen": sums[0].detach(),
        "logps/rejected": sums[1].detach(),
    }
    means = torch.stack(list(per_pair.values())).sum(1) / present.sum().clamp(min=1)
    tokens = lengths.sum()
    metrics = {name: means[i] for i, name in enumerate(per_pair)}
    if entropy is not None:
        metrics["entropy"] = entropy.detach().sum() / tokens.clamp(min=1)
    metrics["num_tokens"] = tokens
    return loss, metrics
