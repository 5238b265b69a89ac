"""What is sampled and how it is scored: rows, an environment, tools and rewards."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from transformers import TrainerState

from rlkern.algorithms.config import MATH, TaskConfig
from rlkern.algorithms.episodes import MakeEnv, held_out_share, play, result
from rlkern.algorithms.rewards import Reward, Rewards
from rlkern.messages import Prompt
from rlkern.options import InputError
from rlkern.rewards.answers import gold_problems
from rlkern.rollout.env import Env, Episode
from rlkern.rollout.tools import Tool, with_tools
from rlkern.rollout.trajectory import Trajectory
from rlkern.rollout.user_code import name_of, user_code
from rlkern.train.algorithm import Algorithm
from rlkern.train.batches import S
from rlkern.train.data import Row, Source, question_key, read_problem, read_task
from rlkern.train.data.prompts import PROMPTS, build_prompt, read_gold
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example
from rlkern.train.trainer import Trainer

_BOXED = "Work step by step, and end with the answer in \\boxed{}."


class Task(Algorithm[S]):
    """The half of an RL algorithm that plays episodes and scores them. It has no loss."""

    Config = TaskConfig
    batch_number = 0  # of the latest batch, for reward functions that follow the run's progress

    def __init__(
        self,
        data: Source | None = None,
        rewards: Reward | Sequence[Reward] = (),
        *,
        tools: Sequence[Tool] = (),
        env: MakeEnv | None = None,
        binary: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(data, **settings)
        self._functions: Any = (
            list(rewards or [MATH]) if isinstance(rewards, list | tuple) else [rewards]
        )
        self.tools, self.env, self._binary = list(tools), env, binary
        self._one_prompt: bool | None = None

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        self.rewards = Rewards(self._functions, self.config.reward_weights, binary=self._binary)

    def functions(self) -> dict[str, list[str]]:
        tools, envs = map(name_of, self.tools), map(name_of, filter(None, [self.env]))
        return {"rewards": list(self.rewards.functions), "tools": list(tools), "env": list(envs)}

    def make_env(self, columns: dict[str, Any]) -> Env:
        env = (self.env or Env)(columns)
        if not isinstance(env, Env):
            raise InputError(f"env must make an rlkern.Env, not a {type(env).__name__}")
        if self.tools:
            env.tools = [*env.tools, *self.tools]
        return env

    def columns(self, row: Row) -> dict[str, Any]:
        """What the row's environment and the rewards get. Override it to check them."""
        return row.columns

    def read(self, row: Row) -> Example:
        columns, instruction = self.columns(row), self.config.instruction
        with user_code("the environment"):
            env = self.make_env(dict(columns))
            opening = env.prompt()
        if opening is None:
            asked, gold = read_problem(row) if self.rewards.checks_math else (read_task(row), None)
            prompt = asked
            if instruction is None and self.rewards.checks_math and asked.plain:
                instruction = _BOXED
        else:
            given = Prompt.of(opening)
            prompt = build_prompt(row, list(given.messages), plain=given.plain)
            asked = read_task(row) if row.filled(*PROMPTS) else prompt
            gold = read_gold(row) if self.rewards.checks_math else None
        prompt = with_tools(prompt.with_instruction(instruction), env.tools)
        return Example(prompt, columns, gold, asked=asked)

    def check(self, examples: list[Example]) -> Iterable[str | None]:
        if self._one_prompt is None:
            self._one_prompt = len({question_key(example.question) for example in examples}) == 1
        if self.env and self._one_prompt:  # as in a game, where each row holds another secret
            for example in examples:
                example.asked = Prompt.of(json.dumps(example.columns, default=str, skipkeys=True))
        if not self.rewards.checks_math:
            return super().check(examples)
        return gold_problems([example.gold for example in examples])

    def encode(self, examples: Sequence[Example], part: str) -> list[Example]:
        self.trainer.policy.chat.check_tools(
            next((e.prompt.tools for e in examples if e.prompt.tools), ())
        )
        return super().encode(examples, part)

    def episodes(
        self,
        examples: Sequence[Example],
        seeds: Sequence[int],
        temperature: float,
        title: str | None = None,
    ) -> list[Env]:
        """Samples an episode of each of this rank's examples, and then rewards them all."""
        envs = play(self, self.make_env, examples, seeds, temperature, title)
        steps, done = getattr(self, "steps", 0), self.batch_number * self.updates
        with self.trainer.clock.phase("reward"):
            self.rewards.score(examples, envs, TrainerState(global_step=done, max_steps=steps))
        return envs

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        temperature = self.config.held_out_temperature
        envs = self.episodes(*held_out_share(self, examples), temperature, "evaluate")
        results = self.trainer.ranks.gather(
            result(e.episode, self._scores(e.episode)) for e in envs
        )
        if any("unscored" in found.metrics for found in results):
            for found in results:
                found.metrics.setdefault("unscored", 0.0)
        return results

    def _scores(self, episode: Episode) -> dict[str, float]:
        if episode.reward is None:
            return {"unscored": 1.0}
        if len(self.rewards.functions) > 1:
            return {"reward": episode.reward} | {
                f"rewards/{k}": v for k, v in episode.rewards.items()
            }
        return {} if "accuracy" in episode.metrics else {"reward": episode.reward}

    def preview(self) -> list[tuple[str, Trajectory]]:
        examples = self.examples[:2]
        envs = self.episodes(examples, self.trainer.seeds(len(examples)), self.config.temperature)
        return [
            (
                f"a sample with reward {env.episode.reward} {env.episode.rewards}",
                env.episode.trajectory,
            )
            for env in envs
        ]
