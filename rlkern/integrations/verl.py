"""For verl: the T2T advantage estimator, a fused head and `compute_score` rewards."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.ops import linear_logprobs, t2t_advantages
from rlkern.options import InputError
from rlkern.rewards import math_correct, search_reward

# verl hands its head only the weight. `verl_head` sets the rest for the length of a forward pass.
HEAD_OPTIONS: ContextVar[Mapping[str, Any]] = ContextVar("head_options")


def t2t_advantage(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Sequence[Any],
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """`algorithm.adv_estimator=t2t`. `algorithm.t2t` sets max_length, alpha and min_length."""
    config = config or {}
    options = dict(config.get("t2t") or {})
    if "max_length" not in options:  # verl may pad only to the longest response
        raise InputError(
            "t2t needs the budget: add '+algorithm.t2t.max_length=${data.max_response_length}'"
        )
    if unknown := set(options) - {"alpha", "min_length", "max_length"}:
        raise InputError(
            f"algorithm.t2t takes alpha, min_length and max_length, not {sorted(unknown)}"
        )
    correct = token_level_rewards.sum(1)
    if ((correct != 0) & (correct != 1)).any():
        raise InputError("t2t needs each response's reward to be 0 or 1, with no KL added to it")
    # Tool output is masked and does not count as length, but it does use up the budget.
    places = torch.arange(1, response_mask.shape[1] + 1, device=response_mask.device)
    finished = (places * response_mask).amax(1) < options["max_length"]
    scale = "group" if config.get("norm_adv_by_std_in_grpo", True) else "none"
    shaped = t2t_advantages(
        correct, response_mask.sum(1), list(index), finished=finished, scale=scale, **options
    )
    advantages = shaped.advantages[:, None] * response_mask
    return advantages, advantages


class FusedLinearForPPO(nn.Module):
    """verl's module of this name. Its arguments tune verl's own code, so they are unused."""

    def __init__(self, chunk_size: int = 512, impl_backend: str = "torch") -> None:
        super().__init__()

    def forward(
        self,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor | None]:
        options = {"entropy": True, "temperature": temperature, **HEAD_OPTIONS.get({})}
        scores = linear_logprobs(hidden_states, vocab_weights, input_ids, **options)
        return scores.logprobs, scores.entropy


def math_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float:
    return float(math_correct([solution_str], [ground_truth])[0])


def search_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float:
    """`ground_truth` is the answers, or Search-R1's {"target": answers}."""
    golds = ground_truth["target"] if isinstance(ground_truth, Mapping) else ground_truth
    return search_reward(solution_str, golds)


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float:
    """The search reward for Search-R1's {"target": answers}, and otherwise the maths reward."""
    score = search_score if isinstance(ground_truth, Mapping) else math_score
    return score(data_source, solution_str, ground_truth)
