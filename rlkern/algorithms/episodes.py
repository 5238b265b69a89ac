"""Plays examples with a trainer's policy, for training and for evaluation."""

from collections.abc import Callable, Sequence
from typing import Any

from rlkern.rollout.env import Env, Episode
from rlkern.rollout.runner import Runner
from rlkern.rollout.sampler import Sampling
from rlkern.rollout.trajectory import Trajectory
from rlkern.rollout.user_code import user_code
from rlkern.train.algorithm import Algorithm
from rlkern.train.config import picked
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example

MakeEnv = Callable[[dict], Env]


def play(
    stage: Algorithm,
    make_env: MakeEnv,
    examples: Sequence[Example],
    seeds: Sequence[int],
    temperature: float,
    title: str | None = None,
) -> list[Env]:
    """An episode of each of this rank's examples, with the stage's settings. All ranks call it."""
    trainer, config, envs = stage.trainer, stage.config, []
    for example, seed in zip(examples, seeds, strict=True):
        with user_code("the environment"):
            envs.append(env := make_env(dict(example.columns)))
        env.episode = Episode(example.prompt, Trajectory(example.tokens))
        env.seed, env.chat = seed, trainer.policy.chat
        if env.tools:
            env.episode.metrics |= {"tools/calls": 0, "tools/failures": 0}
    sampling = Sampling(temperature, config.top_p, config.stop)
    limits: Any = picked(vars(config), Runner) | {"max_positions": trainer.policy.max_positions}
    with trainer.sampling() as sampler:
        runner = Runner(trainer.policy.chat, sampler, sampling, **limits)
        if title:
            with trainer.screen.progress(title, len(envs)) as advance:
                runner.play(envs, advance)
        else:
            runner.play(envs)
    return envs


def held_out_share(
    stage: Algorithm, examples: Sequence[Example]
) -> tuple[Sequence[Example], Sequence[int]]:
    """This rank's examples, and their seeds, which are the same in each evaluation."""
    ranks, seeds = stage.trainer.ranks, stage.trainer.seeds(len(examples), "held-out")
    return ranks.share(examples), ranks.share(seeds)


def result(episode: Episode, metrics: dict[str, float]) -> Result:
    lengths = {"mean_length": episode.trajectory.length, "finished": episode.trajectory.finished}
    return Result(metrics | episode.metrics | lengths, episode.record())
