"""Training on fixed text: supervised fine-tuning and DPO."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rlkern.models.network import Network
from rlkern.models.padding import on_device
from rlkern.models.policy import Policy
from rlkern.models.prefixes import Tokens
from rlkern.models.text import encode_text
from rlkern.ops import LossOutput, dpo_loss, fused_loss, linear_logprobs
from rlkern.rollout.trajectory import Span, Trajectory
from rlkern.train.batches import Batch, Unit, head_input
from rlkern.train.examples import batch_of, step_count
from rlkern.train.loop import Work
from rlkern.train.run import Run
from rlkern.train.update import split


def written(
    policy: Policy, prompt: Tokens, *spans: Span, ended: bool = True, chat: bool = False
) -> Trajectory:
    """Given text as a trajectory. It is cut only where the model's positions run out.

    If `ended`, the model's last turn closes with the end-of-turn token. With `chat` each of them
    does, and the environment speaks in a user's turn.
    """
    own = Trajectory(prompt)
    for i, (text, origin) in enumerate(spans, 1):
        tokens = encode_text(policy.tokenizer, text)
        if origin != "model":
            own = own.observed(policy.user_turn(text) if chat else tokens, text)
        elif chat or (ended and i == len(spans)):
            own = own.wrote((*tokens, policy.end_of_turn), text, "eos")
        else:
            own = own.wrote(tokens, text, "text")
    room = policy.max_positions - len(prompt) if policy.max_positions else len(own.completion)
    if len(own.completion) <= room:
        return own
    return replace(own, completion=own.completion[:room], actions=own.actions[:room], stop="length")


@torch.no_grad()
def token_logprobs(
    run: Run,
    network: Network,
    units: Sequence[Unit],
    temperature: float = 1.0,
    advance: Callable[[int], None] = lambda count: None,
) -> list[list[list[float]]]:
    """The log-probs of the model's own tokens, for each trajectory of each unit."""
    found: list[Any] = [None] * len(units)
    numbered = [replace(unit, data=i) for i, unit in enumerate(units)]
    with run.policy.autocast(), run.phase("reference"):
        for part in split(run, numbered):
            hidden, weight, targets, mask = head_input(network, part)
            options: dict[str, Any] = {"mask": mask, "temperature": temperature}
            rows = linear_logprobs(
                hidden, weight, targets, **options | network.head.options
            ).logprobs.tolist()
            for i, unit in enumerate(part):
                own = zip(rows[i :: len(part)], unit.trajectories, strict=True)
                found[unit.data] = [row[: trajectory.length] for row, trajectory in own]
            advance(len(part))
    return found


def _collector(run: Run, units: Sequence[Unit]) -> Callable[[int], Batch]:
    size = min(run.config.prompts_per_step, len(units))
    return lambda number: Batch(list(run.share(batch_of(units, size, run.config.seed, number))))


def sft_work(
    run: Run, trajectories: Sequence[Trajectory], steps: int, learning_rate: float
) -> Work:
    def loss(units: Sequence[Unit], tokens: int) -> LossOutput:
        inputs, head = head_input(run.policy, units), run.policy.head.options
        return fused_loss(lambda logprobs: -logprobs.sum() / tokens, *inputs, unit="token", **head)

    units = [Unit((trajectory,), trajectory.length) for trajectory in trajectories]
    return Work(steps, learning_rate, _collector(run, units), loss)


def pair_logprobs(
    run: Run, pairs: Sequence[tuple[Trajectory, ...]], title: str
) -> list[list[float]]:
    """The summed log-probs of each pair's two completions, under the policy as it is now."""
    mine, network = [Unit(pair, 1) for pair in run.share(pairs)], run.policy.frozen(copied=False)
    with run.progress(title, len(mine)) as advance:
        found = token_logprobs(run, network, mine, advance=advance)
    return run.gather([list(map(sum, pair)) for pair in found])


def dpo_work(run: Run, pairs: Sequence[tuple[Trajectory, ...]], **options: Any) -> Work:
    """The reference is the policy as it is now. Its log-probs are all that is kept of it."""
    config, policy = run.config, run.policy

    def loss(units: Sequence[Unit], count: int) -> LossOutput:
        ref = on_device([unit.data for unit in units], policy.device, torch.float32).T.flatten()
        inputs = head_input(policy, units)
        return dpo_loss(*inputs, ref, normalizer=count, **options | policy.head.options)

    if config.max_steps:  # no reference for pairs that would never be trained on
        needed = min(len(pairs), config.max_steps * config.prompts_per_step)
        pairs = batch_of(pairs, needed, config.seed, 0)
    refs = run.kept("reference", lambda: pair_logprobs(run, pairs, "reference"))
    units = [Unit(pair, 1, ref) for pair, ref in zip(pairs, refs, strict=True)]
    return Work(step_count(config, len(units)), config.learning_rate, _collector(run, units), loss)
