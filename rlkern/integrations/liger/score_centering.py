"""Liger's REINFORCE with score centering: a token's score, less the sampler's expected one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlkern.head.checks import check_tensor, checker
from rlkern.head.rowwise import row_mean, uncompiled, with_formula
from rlkern.head.support import checked_ids
from rlkern.integrations.liger.common import prepared, token_count
from rlkern.kernels.head.rowwise import Slab
from rlkern.objectives.distillation import floored_logprobs
from rlkern.options import check_choice

_DUAL_CLIP = 3.0


class ISCorrection(NamedTuple):
    """A token's weight is its ratio p / q inside [low, high], and `outside` says what it is else.

    With `sign="ppo"`, only the bound that the advantage pushes towards applies.
    """

    low: float = 0.0
    high: float = math.inf
    outside: str = "drop"
    sign: str = "both"


def _log_mass(rule: ISCorrection | None, log_p: Tensor, log_q: Tensor, positive: Tensor) -> Tensor:
    """log(q w), for the weight w of the ratio p / q."""
    if rule is None:
        return log_q
    low = log_q + (math.log(rule.low) if rule.low > 0 else -math.inf)
    high = log_q + math.log(rule.high) if rule.high < math.inf else torch.full_like(log_q, math.inf)
    inside = (log_p >= low) & (log_p <= high)
    if rule.sign == "ppo":
        capped = (log_p >= low) & (log_p <= log_q + math.log(_DUAL_CLIP))
        inside = torch.where(positive, log_p <= high, capped)
    return torch.where(
        inside, log_p, log_p.clamp(low, high) if rule.outside == "clamp" else -math.inf
    )


class LigerFusedLinearScoreCenteringLoss(nn.Module):
    def __init__(
        self,
        score_center: bool = True,
        correction: ISCorrection | None = None,
        temperature: float = 1.0,
        eps: float = 1e-6,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        if correction is not None:
            check_choice("correction.outside", correction.outside, ("clamp", "drop"))
            check_choice("correction.sign", correction.sign, ("both", "ppo"))
        self.score_center, self.correction = score_center, correction
        self.temperature, self.eps = temperature, eps

    def _terms(
        self, slab: Slab, advantages: Tensor, sampled: Tensor, top_ids: Tensor, log_q: Tensor
    ) -> list[Tensor]:
        """`advantages` and `sampled` are columns. q is the sampler, known at its `top_ids`."""
        logprobs, rule, positive = floored_logprobs(slab.logits), self.correction, advantages >= 0
        chosen, log_p = logprobs.gather(1, slab.targets[:, None]), logprobs.gather(1, top_ids)
        with torch.no_grad():
            entropy, zero = -(logprobs.exp() * logprobs).sum(1, True), torch.zeros_like(chosen)
            weight = _log_mass(rule, (chosen - sampled).clamp(-20, 20), zero, positive).exp()
            # Past its top ids, the sampler is taken to be the policy times `tail_ratio`.
            p, q = log_p.exp(), log_q.exp()
            tail = 1 - q.sum(1, True)
            tail_ratio = tail.clamp(min=0) / (1 - p.sum(1, True)).clamp(min=self.eps)
            kl = (q * (log_q - log_p)).sum(1, True) + tail * tail_ratio.clamp(min=1e-9).log()
            tail_mass = _log_mass(rule, zero, tail_ratio.log(), positive).exp()
            residual = _log_mass(rule, log_p, log_q, positive).exp() - tail_mass * p
        score = weight * chosen
        if self.score_center:
            score = score - (residual * log_p).sum(1, True) + tail_mass * entropy
        return [column[:, 0] for column in (-advantages * score, entropy, kl, weight == 0)]

    @uncompiled
    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        sampler_token_logps: Tensor,
        sampler_topk_ids: Tensor,
        sampler_topk_logps: Tensor,
        bias: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        given = (_input, lin_weight, selected_token_ids, attention_mask, bias)
        inputs, args = prepared(*given, temperature=self.temperature)
        shape = args.targets.shape
        ids, fault = checked_ids("sampler_topk_ids", sampler_topk_ids, args.scored, len(lin_weight))
        checker(attention_mask, args.targets)([fault])
        check_tensor("advantages", advantages, shape, shape[:1], (shape[0], 1))
        check_tensor("sampler_token_logps", sampler_token_logps, shape)
        check_tensor("sampler_topk_logps", sampler_topk_logps, ids.shape)
        wide = torch.promote_types(args.dtype, torch.float32)
        per_token = [
            advantages.reshape(shape[0], -1).expand(shape).reshape(-1, 1).to(wide),
            sampler_token_logps.reshape(-1, 1).to(wide),
            ids.clamp(min=0).flatten(0, -2),
            sampler_topk_logps.to(wide).where(ids >= 0, -1e4).clamp(min=-1e4).flatten(0, -2),
        ]

        def formula(slab: Slab) -> list[Tensor]:
            return self._terms(slab, *(tensor.detach()[slab.positions] for tensor in per_token))

        names = ("entropy", "kl_head", "frac_masked")
        args = with_formula(args, formula, ("losses", *names))
        loss, (_, *metrics) = row_mean(inputs, args, token_count(args.scored, num_items_in_batch))
        tokens = args.scored.sum().clamp(min=1)
        return loss, {name: m.sum() / tokens for name, m in zip(names, metrics, strict=True)}
