"""Modules with the signatures and results of Liger's fused linear GRPO and DPO losses.

`compiled` and `chunk_size` tune Liger's implementation and cannot change a result, so they are
accepted and unused. docs/integrations.md lists what differs on purpose.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlkern.head.checks import IGNORE_INDEX
from rlkern.objectives.preference import PreferenceBatch, PreferenceSettings, pair_terms
from rlkern.ops import GRPOLoss, fused_loss, linear_logprobs
from rlkern.options import InputError, refuse_unused


@torch.no_grad()
def _reference(
    hidden: Tensor | None, weight: Tensor | None, targets: Tensor, **options: Any
) -> Tensor:
    if hidden is None or weight is None:
        raise InputError("use_ref_model is set, so ref_input and ref_weight are needed")
    return linear_logprobs(hidden, weight, targets, **options).logprobs


class LigerFusedLinearGRPOLoss(nn.Module):
    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
    ) -> None:
        super().__init__()
        self.beta, self.use_ref_model, self.temperature = beta, use_ref_model, temperature
        self.loss_type, self.bias_correction = loss_type, use_bias_correction_kl
        # Liger takes every setting with every loss type, and reads only those that apply.
        settings: dict[str, Any] = {
            "epsilon": epsilon_low,
            "epsilon_high": epsilon_high,
            "dual_clip": delta,
        }
        if loss_type == "cispo":
            settings = {"epsilon_high": epsilon_high, "dual_clip": delta}
        elif loss_type == "sapo":
            settings = {
                "sapo_temperature_pos": sapo_temperature_pos,
                "sapo_temperature_neg": sapo_temperature_neg,
                "dual_clip": delta,
            }
        elif loss_type == "dr_grpo":
            settings["max_length"] = max_completion_length
        if delta is not None and delta < 1 + epsilon_high:
            raise InputError(f"delta must be at least 1 + epsilon_high, not {delta}")
        level = importance_sampling_level
        self.loss = GRPOLoss(
            loss_type=loss_type,
            importance_sampling_level=level,
            temperature=temperature,
            **settings,
        )

    def _token_count(self, mask: Tensor, given: Tensor | float | None) -> Tensor:
        """Liger's: the mean count over ranks, since DDP averages the gradients."""
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        count = mask.sum().float() if given is None else torch.as_tensor(given, device=mask.device)
        if given is None and ranks > 1:
            dist.all_reduce(count)
        return (count / ranks).clamp(min=1)

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and (KL, if beta is not 0; the share of clipped tokens)."""
        options: dict[str, Any] = {
            "bias": bias,
            "old_logprobs": old_per_token_logps,
            "weights": vllm_is_ratio,
        }
        if self.beta and self.use_ref_model:
            if (ref := ref_per_token_logps) is None:
                head = {"mask": attention_mask, "bias": ref_bias, "temperature": self.temperature}
                ref = _reference(ref_input, ref_weight, selected_token_ids, **head)
            options |= {
                "ref_logprobs": ref,
                "beta": self.beta,
                "use_bias_correction_kl": self.bias_correction,
            }
        elif self.beta and ref_per_token_logps is not None:
            raise InputError("ref_per_token_logps is given, but use_ref_model is False")
        if self.loss_type in ("dapo", "cispo"):
            options["normalizer"] = self._token_count(attention_mask, num_items_in_batch)
        out = self.loss(
            _input, lin_weight, selected_token_ids, attention_mask, advantages, **options
        )
        clipped = out.metrics["clip_ratio/region_mean"]
        kl = out.metrics.get("kl", torch.zeros_like(clipped))
        return out.loss, (kl, clipped) if self.beta else (clipped,)


class LigerFusedLinearDPOLoss(nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
    ) -> None:
        super().__init__()
        if loss_type == "ipo":
            raise InputError("Liger has no loss_type='ipo'; use rlkern.dpo_loss")
        refuse_unused("label_smoothing", bool(label_smoothing) and loss_type != "robust", loss_type)
        self.settings = PreferenceSettings(
            loss_type, beta, label_smoothing, length_normalize=average_log_prob
        )
        self.ignore_index, self.use_ref_model = ignore_index, use_ref_model
        self.alpha, self.compute_nll_loss = alpha, compute_nll_loss

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the loss and (both log-probs, both mean logits, the NLL, both rewards)."""
        scored, pairs = target != self.ignore_index, len(target) // 2
        targets = target.where(scored, IGNORE_INDEX)
        ref = torch.zeros_like(target, dtype=torch.float32)
        if self.use_ref_model:
            ref = _reference(ref_input, ref_weight, targets, bias=ref_bias)
        batch = PreferenceBatch(scored, ref, None, None, None)

        def objective(logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            losses, rewards = pair_terms(logprobs, batch, self.settings)
            nll = (
                -logprobs[:pairs].sum() / scored[:pairs].sum().clamp(min=1) * self.compute_nll_loss
            )
            return losses.mean() + self.alpha * nll, {"nll": nll, "rewards": rewards}

        out = fused_loss(objective, _input, lin_weight, targets, unit="pair", bias=bias)
        sums = out.logprobs.sum(1)
        sums = sums / scored.sum(1).clamp(min=1) if self.settings.length_normalize else sums
        with torch.no_grad():
            # The mean logit is linear in both, so it needs no matmul.
            rows = _input.unflatten(0, (2, pairs)).mean((1, 2), dtype=sums.dtype)
            means = (rows * lin_weight.mean(0, dtype=sums.dtype)).sum(1)
            means = means if bias is None else means + bias.mean(dtype=sums.dtype)
        return out.loss, (*sums.chunk(2), *means, out.metrics["nll"], *out.metrics["rewards"])
