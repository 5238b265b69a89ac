"""The public functions: log-probs, losses and advantages."""

from rlkern.ops.advantages import ShapedRewards, group_advantages, t2t_advantages
from rlkern.ops.distill import DistillOutput, distill_loss
from rlkern.ops.logprobs import TokenScores, linear_logprobs, linear_logprobs_at, token_logprobs
from rlkern.ops.losses import LossOutput, dpo_loss, fused_loss, grpo_loss, sft_loss, t2t_grpo_loss
from rlkern.ops.modules import DPOLoss, GRPOLoss

__all__ = [
    "DPOLoss",
    "DistillOutput",
    "GRPOLoss",
    "LossOutput",
    "ShapedRewards",
    "TokenScores",
    "distill_loss",
    "dpo_loss",
    "fused_loss",
    "group_advantages",
    "grpo_loss",
    "linear_logprobs",
    "linear_logprobs_at",
    "sft_loss",
    "t2t_advantages",
    "t2t_grpo_loss",
    "token_logprobs",
]
