"""T2T shaping for TRL's GRPOTrainer.

A reward function sees only its own rank's rows, and a group can span ranks. So the shaping comes
after TRL has gathered the rewards, with the lengths gathered too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlkern.objectives.settings import Shaping
from rlkern.ops import t2t_advantages
from rlkern.options import InputError


def _measure(trainer: Any, ids: Sequence[int], written: Sequence[int] | None) -> tuple[int, bool]:
    """How many tokens the model wrote, and whether it stopped before the budget cut it off.

    `written` is 0 for tool output. A stop string leaves no end token, or only padding.
    """
    pad, ends = trainer._tokenizer.pad_token_id, trainer.eos_token_ids
    size = len(ids)
    while size and ids[size - 1] == pad and pad not in ends:
        size -= 1
    length = size if written is None else sum(written[:size])
    # TRL's tool loop counts tool output against the budget. A `rollout_func` need not.
    budget = trainer.args.max_completion_length
    at_budget = size == budget or length >= budget
    return length, length > 0 and (ids[size - 1] in ends or not at_budget)


def shaped_rewards(
    trainer: Any, *, alpha: float = 0.2, min_length: int = 0, reward: int | str = 0
) -> dict[str, Callable[..., Any]]:
    """Replacements for two of the trainer's methods, by name."""
    shaping = Shaping(trainer.args.max_completion_length, min_length, alpha)
    names, stock = trainer.reward_func_names, trainer._calculate_rewards
    if reward not in (*names, *range(len(names))):
        raise InputError(f"reward must be one of {names} or its index, not {reward!r}")
    column = names.index(reward) if isinstance(reward, str) else reward
    stock_generate = trainer._generate
    tool_masks: list[Any] = []

    def generate(prompts: Any) -> Any:
        """TRL does not pass on to its rewards which tokens were tool output."""
        result = stock_generate(prompts)
        tool_masks[:] = result[2] or ()
        return result

    def calculate(
        inputs: Any, prompts: Any, completions: Any, ids: Sequence[Sequence[int]]
    ) -> Tensor:
        rewards = stock(inputs, prompts, completions, ids)
        masks = tool_masks or [None] * len(ids)
        measured = [_measure(trainer, row, mask) for row, mask in zip(ids, masks, strict=True)]
        local = torch.tensor(measured, device=rewards.device)
        lengths, finished = trainer.accelerator.gather(local).T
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

    return {"_generate": generate, "_calculate_rewards": calculate}
