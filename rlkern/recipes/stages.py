"""Training stages on fixed text: supervised fine-tuning and DPO."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rlkern.models.policy import Policy, Tokens
from rlkern.models.text import defuse
from rlkern.ops import LossOutput, dpo_loss, fused_loss, linear_logprobs
from rlkern.rollout import Trajectory
from rlkern.train.examples import batches, step_count
from rlkern.train.loop import Batch, Stage, Unit, head_input, micro_batches
from rlkern.train.run import Run


def written(policy: Policy, prompt: Tokens, text: str) -> Trajectory:
    """Text from a file as a completion. It is cut only where the model's positions run out."""
    ids = policy.tokenizer(defuse(text, policy.tokenizer), add_special_tokens=False)["input_ids"]
    budget = policy.max_positions - len(prompt) if policy.max_positions else len(ids) + 1
    return Trajectory(prompt, (*ids, policy.end_of_turn)[:budget], len(ids) < budget, text)


def _batches(run: Run, units: Sequence[Unit]) -> Iterator[Batch]:
    config = run.config
    for batch in batches(units, min(config.prompts_per_step, len(units)), config.seed):
        yield Batch(sorted(run.share(batch), key=Unit.width))


def sft_stage(
    run: Run, policy: Policy, trajectories: Sequence[Trajectory], epochs: int, learning_rate: float
) -> Stage:
    def loss(units: Sequence[Unit], tokens: int) -> LossOutput:
        inputs, head = head_input(policy, units), policy.head.options
        return fused_loss(lambda logprobs: -logprobs.sum() / tokens, *inputs, unit="token", **head)

    units = [Unit((trajectory,), len(trajectory.completion)) for trajectory in trajectories]
    steps = step_count(replace(run.config, epochs=epochs, max_steps=None), len(units))
    steps = min(steps, run.config.max_steps or steps)
    return Stage("sft", steps, learning_rate, _batches(run, units), loss)


@torch.no_grad()
def pair_logprobs(
    run: Run, policy: Policy, pairs: Sequence[tuple[Trajectory, ...]], title: str
) -> list[list[float]]:
    """The summed log-probs of each pair's two completions."""
    mine = sorted((Unit(pair, 1, i) for i, pair in enumerate(run.share(pairs))), key=Unit.width)
    sums = {}
    with run.progress(title, len(mine)) as advance, run.accelerator.autocast():
        for units in micro_batches(mine, run.config.micro_batch_tokens):
            hidden, weight, targets, mask = head_input(policy, units)
            scores = linear_logprobs(hidden, weight, targets, mask=mask, **policy.head.options)
            both = scores.logprobs.sum(1).view(2, -1).T.tolist()
            sums.update({unit.data: own for unit, own in zip(units, both, strict=True)})
            advance(len(units))
    return run.gather(sums[i] for i in range(len(mine)))


def dpo_stage(
    run: Run, policy: Policy, pairs: Sequence[tuple[Trajectory, ...]], **options: Any
) -> Stage:
    """The reference is the policy as it is now. Its log-probs are all that is kept of it."""

    def loss(units: Sequence[Unit], count: int) -> LossOutput:
        ref = torch.tensor([unit.data for unit in units], device=policy.device).T.flatten()
        inputs = head_input(policy, units)
        return dpo_loss(*inputs, ref, normalizer=count, **options | policy.head.options)

    config = run.config
    if config.max_steps:  # no reference for pairs that would never be trained on
        needed = min(len(pairs), config.max_steps * config.prompts_per_step)
        pairs = next(batches(pairs, needed, config.seed))
    refs = pair_logprobs(run, policy, pairs, "reference")
    units = [Unit(pair, 1, ref) for pair, ref in zip(pairs, refs, strict=True)]
    steps = step_count(config, len(units))
    return Stage("dpo", steps, config.learning_rate, _batches(run, units), loss)
