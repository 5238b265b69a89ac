"""Liger's fused linear GRPO loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.head.checks import check_tensor
from rlkern.integrations.liger.common import reference_logprobs, token_count
from rlkern.ops import GRPOLoss, LossOutput, fused_loss
from rlkern.options import InputError, refuse_unused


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
        elif loss_type == "luspo":  # the mean over rows of their tokens' sum
            loss_type, settings["max_length"] = "dr_grpo", 1
        if delta is not None and delta < 1 + epsilon_high:
            raise InputError(f"delta must be at least 1 + epsilon_high, not {delta}")
        level = importance_sampling_level
        self.vespo = ((vespo_k_pos, vespo_k_neg), (vespo_lambda_pos, vespo_lambda_neg))
        if loss_type == "vespo":
            refuse_unused("delta", delta is not None, loss_type)
            refuse_unused("importance_sampling_level", level != "token", loss_type)
            return
        self.loss = GRPOLoss(
            loss_type=loss_type,
            importance_sampling_level=level,
            temperature=temperature,
            **settings,
        )

    def _vespo_weights(
        self, log_ratios: Tensor, advantages: Tensor, sampler_ratios: Tensor | None, mask: Tensor
    ) -> Tensor:
        """A gamma kernel w^k exp(rate (1 - w)) of each row's whole ratio w."""
        lowest = math.log(1e-8)
        log_weight = log_ratios.clamp(-20, 20).sum(1, keepdim=True)
        if sampler_ratios is not None:
            logs = sampler_ratios.reshape(len(mask), -1).log().clamp(lowest, 20)
            logs = logs.where(mask, 0) if logs.shape == mask.shape else logs
            log_weight = log_weight + logs.sum(1, keepdim=True)
        log_weight = log_weight.clamp(lowest, 20)
        k, rate = (torch.where(advantages >= 0, *pair) for pair in self.vespo)
        return (k * log_weight - rate.clamp(min=1e-4) * log_weight.expm1()).exp()

    def _vespo(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        mask: Tensor,
        advantages: Tensor,
        **given: Any,
    ) -> LossOutput:
        """Takes `grpo_loss`'s arguments. A row's weight is a constant that its log-probs decide."""
        check_tensor("advantages", advantages, targets.shape[:1])
        scored, advantages = mask.bool(), advantages.detach()[:, None]
        old, ref = given["old_logprobs"], given.get("ref_logprobs")

        def objective(logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            log_ratios = (logprobs - (logprobs if old is None else old).detach()).where(scored, 0)
            with torch.no_grad():
                weights = self._vespo_weights(log_ratios, advantages, given["weights"], scored)
            gap = ((logprobs if ref is None else ref.detach()) - logprobs).where(scored, 0)
            kl = (gap.expm1() - gap) * (log_ratios.exp() if self.bias_correction else 1)
            loss = (self.beta * kl - weights * advantages * logprobs).sum() / given["normalizer"]
            mean_kl = kl.sum() / scored.sum().clamp(min=1)
            return loss, {"kl": mean_kl, "clip_ratio/region_mean": torch.zeros_like(mean_kl)}

        head = {"bias": given["bias"], "temperature": self.temperature}
        return fused_loss(objective, hidden, weight, targets, mask, **head)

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
                ref = reference_logprobs(ref_input, ref_weight, selected_token_ids, **head)
            options |= {
                "ref_logprobs": ref,
                "beta": self.beta,
                "use_bias_correction_kl": self.bias_correction,
            }
        elif self.beta and ref_per_token_logps is not None:
            raise InputError("ref_per_token_logps is given, but use_ref_model is False")
        if self.loss_type in ("dapo", "cispo", "vespo"):
            options["normalizer"] = token_count(attention_mask, num_items_in_batch)
        out = (self._vespo if self.loss_type == "vespo" else self.loss)(
            _input, lin_weight, selected_token_ids, attention_mask, advantages, **options
        )
        clipped = out.metrics["clip_ratio/region_mean"]
        kl = out.metrics.get("kl", torch.zeros_like(clipped))
        return out.loss, (kl, clipped) if self.beta else (clipped,)
