"""GRPO on any environment: a recipe plays episodes, and this turns them into updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from rlkern.models.padding import on_device, pad
from rlkern.objectives.advantages import Shaping
from rlkern.ops import LossOutput, group_advantages, grpo_loss, t2t_advantages
from rlkern.ops.advantages import SCALES
from rlkern.options import check_choice, check_count, check_number, option
from rlkern.recipes.stages import token_logprobs
from rlkern.rollout.rollouts import Rollouts
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.batches import Batch, Unit, head_input
from rlkern.train.config import TrainConfig
from rlkern.train.examples import batch_of, step_count
from rlkern.train.job import Job
from rlkern.train.loop import Result, Work
from rlkern.train.run import Run

T = TypeVar("T")
_LOGGED_SAMPLES = 2  # of each step


@dataclass(frozen=True)
class GRPOConfig(TrainConfig):
    scale: str = option("group", "advantages are divided by the std of: group, batch or none")
    beta: float = option(0.0, "the weight of the KL to the model that the stage starts from")
    entropy_coef: float = option(0.0, "the weight of an entropy bonus")
    updates_per_rollout: int = option(1, "optimiser steps on each batch of samples")
    epsilon: float = option(0.2, "the clip range of the steps after a batch's first")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("scale", self.scale, SCALES)
        check_count("updates_per_rollout", self.updates_per_rollout)
        for name in ("beta", "entropy_coef", "epsilon"):
            check_number(name, getattr(self, name), at_least=0)


@dataclass(frozen=True)
class Episode:
    trajectories: tuple[Trajectory, ...]  # all are trained on the episode's advantage
    reward: float
    scores: dict[str, float]  # logged as means, in training and on held-out rows
    shown: dict[str, Any] = field(default_factory=dict)  # prompt and completion, for the report
    correct: bool | None = None  # T2T shaping needs it

    @property
    def length(self) -> int:
        return sum(trajectory.length for trajectory in self.trajectories)

    @property
    def finished(self) -> bool:
        return all(trajectory.finished for trajectory in self.trajectories)


# An episode for each item, from its seed. There may be no items.
Play = Callable[[Rollouts, Sequence[T], Sequence[int]], list[Episode]]


class _Row(NamedTuple):
    advantage: float
    reference: list[float]


def play_all(
    job: Job, play: Play[T], items: Sequence[T], temperature: float, title: str, top_p: float = 1.0
) -> list[Episode]:
    """An episode for each item, over all processes. Each call has the same random numbers."""
    mine, seeds = job.share(items), job.share(job.seeds(len(items), "held-out"))
    episodes, size = [], job.config.sample_batch_size
    with job.progress(title, len(mine)) as advance, job.rollouts(temperature, top_p) as rollouts:
        for start in range(0, len(mine), size):
            episodes += play(rollouts, mine[start : start + size], seeds[start : start + size])
            advance(len(episodes) - start)
    return job.gather(episodes)


def evaluate_episodes(
    run: Run, play: Play[T], items: Sequence[T], moment: str, top_p: float = 1.0
) -> list[Result]:
    return [
        Result(own.scores | {"mean_length": own.length, "finished": own.finished}, own.shown)
        for own in play_all(run, play, items, run.eval_temperature, f"evaluate {moment}", top_p)
    ]


def _rewards(
    run: Run, episodes: Sequence[Episode], groups: list[int], shaping: Shaping | None
) -> list[float]:
    """Of the whole step, since a group may span processes. T2T adds its length term."""
    facts = run.gather((own.reward, own.correct, own.length, own.finished) for own in episodes)
    rewards, correct, lengths, finished = map(list, zip(*facts, strict=True))
    if shaping is None:
        return rewards
    shaped = t2t_advantages(correct, lengths, groups, finished=finished, **vars(shaping)).rewards
    rows = zip(rewards, shaped.tolist(), correct, finished, strict=True)
    return [reward - (right and done) + own for reward, own, right, done in rows]


def _metrics(episodes: Sequence[Episode], rewards: Sequence[float]) -> dict[str, Sequence[float]]:
    names = episodes[0].scores if episodes else ()
    return {name: [own.scores[name] for own in episodes] for name in names} | {
        "reward": rewards,
        "completions/mean_length": [own.length for own in episodes],
        "completions/mean_length_correct": [own.length for own in episodes if own.correct],
        "completions/mean_length_wrong": [own.length for own in episodes if own.correct is False],
        "completions/clipped_ratio": [not own.finished for own in episodes],
    }


def grpo_work(
    run: Run,
    config: GRPOConfig,
    name: str,
    items: Sequence[T],
    play: Play[T],
    shaping: Shaping | None = None,
) -> Work:
    """The reference, if `config.beta` asks for one, is the policy as it is now."""
    policy, size = run.policy, config.group_size
    reference = policy.frozen() if config.beta else None

    def collect(number: int) -> Batch:
        prompts = batch_of(items, config.prompts_per_step, config.seed, number)
        rows = [item for item in prompts for _ in range(size)]
        with run.rollouts(config.temperature) as rollouts:
            episodes = play(
                rollouts, run.share(rows), run.share(run.seeds(len(rows), name, number))
            )
        groups = [row // size for row in range(len(rows))]
        rewards = _rewards(run, episodes, groups, shaping)
        advantages = run.share(group_advantages(rewards, groups, scale=config.scale).tolist())
        units = [
            Unit(
                (own,), own.length, advantage, bool(advantage or config.beta or config.entropy_coef)
            )
            for episode, advantage in zip(episodes, advantages, strict=True)
            for own in episode.trajectories
            if own.length
        ]
        refs = (
            token_logprobs(run, reference, units, config.temperature)
            if reference
            else [[[]]] * len(units)
        )
        units = [
            replace(unit, data=_Row(unit.data, ref))
            for unit, (ref,) in zip(units, refs, strict=True)
        ]
        mine = run.share(rewards)
        samples = [
            own.shown | {"reward": reward} for own, reward in zip(episodes, mine, strict=True)
        ]
        return Batch(units, _metrics(episodes, mine), samples[::size][:_LOGGED_SAMPLES])

    def loss(units: Sequence[Unit], tokens: int, *, on_policy: bool) -> LossOutput:
        def padded(rows: Sequence[Sequence[float]]) -> torch.Tensor:
            return pad(rows, policy.device, dtype=np.float32)[0]

        sampled = padded([unit.trajectories[0].logprobs for unit in units])
        out = grpo_loss(
            *head_input(policy, units),
            on_device([unit.data.advantage for unit in units], policy.device, torch.float32),
            old_logprobs=None if on_policy else sampled,
            ref_logprobs=padded([unit.data.reference for unit in units]) if reference else None,
            beta=config.beta,
            epsilon=config.epsilon,
            entropy_coef=config.entropy_coef,
            temperature=config.temperature,
            normalizer=tokens,
            **policy.head.options,
        )
        gap = (out.logprobs - sampled).abs().sum() / sum(unit.count for unit in units)
        out.metrics["sampling/sampling_logp_difference/mean"] = gap
        return out

    updates = config.updates_per_rollout
    first, later = partial(loss, on_policy=True), partial(loss, on_policy=False)
    return Work(
        step_count(config, len(items), updates),
        config.learning_rate,
        collect,
        first,
        updates,
        later,
    )
