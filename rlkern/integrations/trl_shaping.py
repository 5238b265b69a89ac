"""T2T shaping for TRL's GRPOTrainer.

A reward function sees only its own rank's rows, and a group can span ranks. So the shaping comes
after TRL has gathered the rewards, with the lengths gathered too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkern.objectives.advantages import Shaping
from rlkern.ops import t2t_advantages
from rlkern.options import InputError


def shaped_rewards(
    trainer: Any, *, alpha: float = 0.2, min_length: int = 0, reward: int | str = 0
) -> Callable[..., Tensor]:
    """A replacement for the trainer's `_calculate_rewards`."""
    shaping = Shaping(trainer.args.max_completion_length, min_length, alpha)
    names, stock = trainer.reward_func_names, trainer._calculate_rewards
    if reward not in (*names, *range(len(names))):
        raise InputError(f"reward must be one of {names} or its index, not {reward!r}")
    column = names.index(reward) if isinstance(reward, str) else reward

    def calculate(
        inputs: Any, prompts: Any, completions: Any, ids: Sequence[Sequence[int]]
    ) -> Tensor:
        rewards = stock(inputs, prompts, completions, ids)
        ends = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}
        own = [(len(row), len(row) > 0 and row[-1] in ends) for row in ids]
        lengths, finished = trainer.accelerator.gather(torch.tensor(own, device=rewards.device)).T
        scored = ~rewards[:, column].isnan()  # a reward of None is left out of its group
        correct = rewards[scored, column]
        if ((correct != 0) & (correct != 1)).any():
            raise InputError(f"t2t needs the reward {names[column]!r} to be 0, 1 or None")
        training = trainer.model.training
        size = trainer.num_generations if training else trainer.num_generations_eval
        groups = torch.arange(len(rewards), device=rewards.device) // size
        rewards[scored, column] = t2t_advantages(
            correct, lengths[scored], groups[scored], finished=finished[scored], **vars(shaping)
        ).rewards
        accuracy = (correct * finished[scored]).mean().item()
        trainer._metrics["train" if training else "eval"]["t2t/accuracy"].append(accuracy)
        return rewards

    return calculate
