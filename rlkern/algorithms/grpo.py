"""GRPO and its relatives. A step is: sample groups, reward them, take advantages, and the loss."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rlkern.algorithms.config import GRPOConfig
from rlkern.algorithms.rewards import Reward
from rlkern.algorithms.task import Task
from rlkern.models.network import Network
from rlkern.models.padding import on_device, pad
from rlkern.objectives.settings import PolicySettings
from rlkern.ops import LossOutput, group_advantages, grpo_loss
from rlkern.rollout.env import Episode
from rlkern.train.batches import Batch, Sample, head_input
from rlkern.train.data import Source
from rlkern.train.examples import batch_of

_LOGGED_EPISODES = 2  # of each step
_IMPORTANCE_CAP = 2.0  # on the ratio of the trainer's probability to another engine's


class Outcome(NamedTuple):
    """What every rank learns of an episode, since its group may span ranks."""

    group: int
    reward: float
    correct: bool | None
    length: int  # the model's own tokens
    finished: bool


Shaping = Callable[[Sequence[Outcome]], Sequence[float]]  # new rewards for a step's outcomes


@dataclass(frozen=True)
class Rollout(Sample):
    """One episode's trajectory, with what the loss needs for it."""

    advantage: float
    reference: Sequence[float] = ()  # each token's log-prob under the reference model
    old: Sequence[float] = ()  # under the trainer's own policy, where the sampler's differs

    @property
    def share(self) -> int:
        return self.trajectories[0].length


class GRPO(Task[Rollout]):
    """Samples a group of episodes for each prompt, and favours those above their group's mean.

    `rewards` are functions as TRL takes them; without any, a row's answer is checked as maths.
    `tools` are plain functions that the model may call, and `env` makes an `Env` from a row.
    """

    name = "grpo"
    Config = GRPOConfig
    Sample = Rollout
    step_line = {  # noqa: RUF012
        "reward": "reward",
        "length": "completions/mean_length",
        "cut off": "completions/clipped_ratio",
        "accuracy": "accuracy",
        "entropy": "entropy",
        "kl": "kl",
    }
    reference: Network | None = None

    def __init__(
        self,
        data: Source | None = None,
        rewards: Reward | Sequence[Reward] = (),
        *,
        shaping: Shaping | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(data, rewards, **settings)
        self.shaping = shaping

    @property
    def updates(self) -> int:
        return self.config.updates_per_rollout

    def prepare(self) -> None:
        config = self.config
        self.steps = config.max_steps or config.epoch_steps(len(self.examples)) * self.updates
        with self.trainer.ranks.in_step():
            self.reference = self.trainer.policy.frozen() if config.beta else None

    def release(self) -> None:
        self.reference = None

    def batch(self, number: int) -> Batch[Rollout]:
        config, self.batch_number = self.config, number
        episodes: dict[int, Episode] = {}  # this rank's, by their row in the step
        outcomes: dict[int, Outcome] = {}  # every rank's, of the episodes that got a reward
        for attempt in range(1 + config.resample_rounds):
            episodes |= (sampled := self._sample_and_reward(number, attempt))
            outcomes |= self._outcomes(sampled)
            mixed = _mixed_groups(outcomes)[: config.prompts_per_step]
            if len(mixed) == config.prompts_per_step:
                break
        rewards = self._shaped(outcomes)
        rows = [r for r in outcomes if not config.resample_rounds or outcomes[r].group in mixed]
        groups, values = [outcomes[row].group for row in rows], [rewards[row] for row in rows]
        advantages = group_advantages(values, groups, scale=config.scale).tolist() if rows else []
        trained = [(episodes[r], a) for r, a in zip(rows, advantages, strict=True) if r in episodes]
        logged = [e.record() | {"reward": rewards.get(row)} for row, e in episodes.items()]
        return Batch(
            self._rollouts(trained),
            self._metrics(episodes, rewards),
            logged[:: config.group_size][:_LOGGED_EPISODES],
            _why_no_signal(list(outcomes.values()), advantages),
        )

    def _sample_and_reward(self, number: int, attempt: int) -> dict[int, Episode]:
        """This rank's episodes of one round. Later rounds take prompts in an order of their own."""
        trainer, config, size = self.trainer, self.config, self.config.prompts_per_step
        if attempt:
            prompts = batch_of(self.examples, size, f"{trainer.config.seed}/{attempt}", number)
        else:
            prompts = self.items_of(self.examples, size, number)
        examples = [example for example in prompts for _ in range(config.group_size)]
        rows = range(attempt * len(examples), (attempt + 1) * len(examples))
        seeds = trainer.seeds(rows.stop, self.name, number)[rows.start :]
        share = trainer.ranks.share
        envs = self.episodes(share(examples), share(seeds), config.temperature)
        return {row: env.episode for row, env in zip(share(rows), envs, strict=True)}

    def _outcomes(self, episodes: dict[int, Episode]) -> dict[int, Outcome]:
        size = self.config.group_size
        mine = (
            (
                row,
                Outcome(
                    row // size, e.reward, e.correct, e.trajectory.length, e.trajectory.finished
                ),
            )
            for row, e in episodes.items()
            if e.reward is not None
        )
        return dict(self.trainer.ranks.gather(mine))

    def _shaped(self, outcomes: dict[int, Outcome]) -> dict[int, float]:
        listed = list(outcomes.values())
        rewards = self.shaping(listed) if self.shaping and listed else [o.reward for o in listed]
        return dict(zip(outcomes, rewards, strict=True))

    def _rollouts(self, trained: Sequence[tuple[Episode, float]]) -> list[Rollout]:
        """One with no advantage, and no KL or entropy term, only counts towards the normaliser."""
        config, trainer = self.config, self.trainer
        by_sequence = PolicySettings(**config.loss_options).counts_sequences
        rollouts = [
            Rollout(
                (episode.trajectory,),
                1 if by_sequence else episode.trajectory.length,
                advantage,
                live=bool(advantage or config.beta or config.entropy_coef),
            )
            for episode, advantage in trained
            if episode.trajectory.length
        ]
        networks = {"reference": self.reference}
        if not trainer.sampler.exact:
            with trainer.ranks.in_step():
                networks["old"] = trainer.policy.frozen(copied=False)
        live = [i for i, rollout in enumerate(rollouts) if rollout.live]
        for name, network in networks.items():
            if network:
                found = self.token_logprobs(
                    network, [rollouts[i] for i in live], config.temperature
                )
                for i, (logprobs,) in zip(live, found, strict=True):
                    rollouts[i] = replace(rollouts[i], **{name: logprobs})  # type: ignore[arg-type]
        return rollouts

    def loss(self, samples: Sequence[Rollout], normalizer: int) -> LossOutput:
        trainer, device = self.trainer, self.trainer.policy.device

        def padded(rows: Sequence[Sequence[float]]) -> torch.Tensor:
            return pad(rows, device, dtype=np.float32)[0]

        old = sampled = padded([rollout.trajectories[0].logprobs for rollout in samples])
        weights = None
        if not trainer.sampler.exact:
            old = padded([rollout.old for rollout in samples])
            weights = (old - sampled).exp().clamp(max=_IMPORTANCE_CAP)
        out = grpo_loss(
            *head_input(trainer.policy, samples),
            on_device([rollout.advantage for rollout in samples], device, torch.float32),
            old_logprobs=old if self.update else None,  # a batch's first update is on-policy
            ref_logprobs=padded([r.reference for r in samples]) if self.reference else None,
            weights=weights,
            temperature=self.config.temperature,
            normalizer=normalizer,
            **self.config.loss_options | trainer.head_options,
        )
        gap = (out.logprobs - sampled).abs().sum() / sum(rollout.share for rollout in samples)
        out.metrics["sampling/sampling_logp_difference/mean"] = gap
        return out

    def _metrics(
        self, episodes: dict[int, Episode], rewards: dict[int, float]
    ) -> dict[str, list[float]]:
        """Over every episode that this rank sampled, whether or not it is trained on."""
        metrics = defaultdict(list)
        for row, episode in episodes.items():
            length, kind = episode.trajectory.length, {True: "correct", False: "wrong"}
            values = episode.metrics | {f"rewards/{k}/mean": v for k, v in episode.rewards.items()}
            values |= {"reward": rewards[row]} if row in rewards else {}
            values["completions/mean_length"] = length
            if episode.correct is not None:
                values[f"completions/mean_length_{kind[bool(episode.correct)]}"] = length
            values["completions/clipped_ratio"] = not episode.trajectory.finished
            values["completions/unscored_ratio"] = row not in rewards
            for name, value in values.items():
                metrics[name].append(float(value))
        return dict(metrics) | {k: [v] for k, v in self.trainer.sampler.metrics().items()}


def _mixed_groups(outcomes: dict[int, Outcome]) -> list[int]:
    """The groups whose rewards are not all equal."""
    rewards = defaultdict(set)
    for outcome in outcomes.values():
        rewards[outcome.group].add(outcome.reward)
    return [group for group, distinct in rewards.items() if len(distinct) > 1]


def _why_no_signal(outcomes: Sequence[Outcome], advantages: Sequence[float]) -> str | None:
    if not outcomes:
        return "no completion got a reward"
    if not any(outcome.finished for outcome in outcomes):
        return "every completion was cut off (raise --max-new-tokens)"
    if any(advantages):
        return None
    verdicts = {outcome.correct for outcome in outcomes}
    if verdicts in ({True}, {False}):
        return f"every advantage was 0, as every answer was {'right' if any(verdicts) else 'wrong'}"
    return "every advantage was 0, as each group's rewards were all equal"
