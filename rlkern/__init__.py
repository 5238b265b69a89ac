"""Fused log-prob, GRPO and DPO kernels for LLM post-training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlkern.algorithms.dpo import DPO
    from rlkern.algorithms.grpo import GRPO
    from rlkern.algorithms.sft import SFT
    from rlkern.integrations.trl import patch
    from rlkern.models.logprobs import ModelHead, ModelScores, model_head, model_logprobs
    from rlkern.ops import *  # noqa: F403
    from rlkern.options import option
    from rlkern.rollout.env import Env
    from rlkern.train.recipe import Recipe
    from rlkern.train.trainer import Trainer

__all__ = [  # noqa: F405
    "DPO",
    "GRPO",
    "SFT",
    "DPOLoss",
    "DistillOutput",
    "Env",
    "GRPOLoss",
    "LossOutput",
    "ModelHead",
    "ModelScores",
    "Recipe",
    "ShapedRewards",
    "TokenScores",
    "Trainer",
    "distill_loss",
    "dpo_loss",
    "fused_loss",
    "group_advantages",
    "grpo_loss",
    "linear_logprobs",
    "linear_logprobs_at",
    "model_head",
    "model_logprobs",
    "option",
    "patch",
    "sft_loss",
    "t2t_advantages",
    "t2t_grpo_loss",
    "token_logprobs",
]

_HOMES = {
    "ModelHead": "models.logprobs",
    "ModelScores": "models.logprobs",
    "model_head": "models.logprobs",
    "model_logprobs": "models.logprobs",
    **{name: f"algorithms.{name.lower()}" for name in ("DPO", "GRPO", "SFT")},
    "Recipe": "train.recipe",
    "Trainer": "train.trainer",
    "Env": "rollout.env",
    "option": "options",
    "patch": "integrations.trl",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line and the answer checkers start without torch.
    if name in ("nli", "rewards"):
        return import_module(f"rlkern.{name}")
    if name in __all__:
        globals()[name] = getattr(import_module(f"rlkern.{_HOMES.get(name, 'ops')}"), name)
        return globals()[name]
    raise AttributeError(f"module 'rlkern' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "nli", "rewards"]
