"""Problems with a checked answer or a user's own reward, for training and for `rlkern eval`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from rlkern.models.prefixes import Tokens
from rlkern.models.text import with_instruction
from rlkern.options import InputError, imported, option
from rlkern.recipes.grpo import Episode
from rlkern.rewards import math_correct
from rlkern.rollout.rollouts import Rollouts
from rlkern.train.data import Row, read_rows
from rlkern.train.examples import Example
from rlkern.train.job import Job

_MATHS = "Work step by step, and end with the answer in \\boxed{}."
_ANSWERS = ("answer", "ground_truth", "solution", "reward_model.ground_truth")


@dataclass(frozen=True)
class ProblemConfig:
    instruction: str | None = option(
        None, f"follows each prompt; without it, plain maths questions get: {_MATHS}"
    )
    reward: str | None = option(None, "module:function for a reward in place of the maths check")


@dataclass(frozen=True)
class Problem(Example):
    answer: str | None
    columns: dict[str, Any]  # for a user's reward


class Problems:
    def __init__(self, job: Job, config: ProblemConfig, *, binary: bool) -> None:
        """`binary` requires a user's reward to be 0 or 1, which then says what is correct."""
        self.job, self.config, self.binary = job, config, binary
        self.reward = imported("reward", config.reward) if config.reward else None

    def read(self, source: str) -> list[Problem]:
        return list(map(self.problem, read_rows(source, self.job.config.columns)))

    def problem(self, row: Row) -> Problem:
        prompt, instruction = row.prompt("question", "problem", "prompt"), self.config.instruction
        if instruction is None:
            instruction = _MATHS if isinstance(prompt, str) and not self.reward else ""
        prompt = with_instruction(prompt, instruction)
        return (
            Problem(prompt, None, row.values)
            if self.reward
            else Problem(prompt, row.text(*_ANSWERS), {})
        )

    def play(
        self, rollouts: Rollouts, items: Sequence[tuple[Problem, Tokens]], seeds: Sequence[int]
    ) -> list[Episode]:
        problems = [problem for problem, _ in items]
        found = rollouts.sample(
            [tokens for _, tokens in items], seeds, self.job.config.max_new_tokens
        )
        with self.job.phase("reward"):
            if self.reward:
                rewards = self._own_rewards(problems, [own.text for own in found])
            else:  # a completion that the budget cut off is wrong, whatever it holds
                texts = [own.text if own.finished else "" for own in found]
                rewards = list(map(float, math_correct(texts, [str(p.answer) for p in problems])))
        episodes = []
        for problem, own, reward in zip(problems, found, rewards, strict=True):
            shown = {"prompt": problem.prompt, "answer": problem.answer, "completion": own.text}
            if self.binary:
                episodes.append(
                    Episode(
                        (own,),
                        reward,
                        {"accuracy": reward},
                        shown | {"correct": reward == 1},
                        reward == 1,
                    )
                )
            else:
                episodes.append(Episode((own,), reward, {"reward": reward}, shown))
        return episodes

    def _own_rewards(self, problems: Sequence[Problem], texts: list[str]) -> list[float]:
        """Called as TRL calls a reward function: a chat prompt's completion is a message too."""
        if not (self.reward and problems):
            return []
        names = {name for problem in problems for name in problem.columns}
        given = {name: [problem.columns.get(name) for problem in problems] for name in names}
        given |= {"prompts": [], "completions": []}
        for problem, text in zip(problems, texts, strict=True):
            if isinstance(problem.prompt, str):
                given["prompts"].append(problem.prompt)
                given["completions"].append(text)
            else:
                given["prompts"].append(
                    [{"role": role, "content": own} for role, own in problem.prompt]
                )
                given["completions"].append([{"role": "assistant", "content": text}])
        result = self.reward(**given)
        rewards = result.tolist() if hasattr(result, "tolist") else result
        source = f"the reward {self.config.reward}"
        if not (isinstance(rewards, (list, tuple)) and len(rewards) == len(texts)):
            raise InputError(
                f"{source} must give a list of {len(texts)} numbers, not {str(rewards)[:60]}"
            )
        for reward in rewards:
            if not (isinstance(reward, Real) and math.isfinite(reward)):
                raise InputError(f"{source} gave {reward!r}, which is not a finite number")
            if self.binary and reward not in (0, 1):
                raise InputError(
                    f"{source} gave {reward!r}, but T2T shaping and pass@k need 0 or 1"
                )
        return list(map(float, rewards))
