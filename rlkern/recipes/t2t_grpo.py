"""T2T-GRPO: sample a group a problem, check the answers, shape rewards by length, and update."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlkern.models.policy import Policy, Tokens
from rlkern.objectives.advantages import Shaping
from rlkern.ops import LossOutput, grpo_loss, linear_logprobs, t2t_advantages
from rlkern.ops.advantages import SCALES
from rlkern.options import check_choice, check_number, option
from rlkern.recipes.word_problems import word_problems
from rlkern.rewards import math_correct
from rlkern.rollout import Trajectory
from rlkern.train.config import TrainConfig
from rlkern.train.data import read_rows
from rlkern.train.examples import Example, batches, encode, hold_out, step_count
from rlkern.train.loop import Batch, Stage, Unit, head_input
from rlkern.train.report import Samples
from rlkern.train.run import Run


@dataclass(frozen=True)
class Config(TrainConfig):
    instruction: str = option(
        "Work step by step, and end with the answer in \\boxed{}.", "follows each question"
    )
    alpha: float = option(0.2, "the strength of T2T's length shaping; 0 is plain GRPO")
    min_length: int = option(0, "the length at which shaping starts")
    scale: str = option("group", "advantages are divided by the std of: group, batch or none")
    beta: float = option(0.0, "the weight of the KL to the starting model")

    def __post_init__(self) -> None:
        super().__post_init__()
        Shaping(self.max_new_tokens, self.min_length, self.alpha)
        check_choice("scale", self.scale, SCALES)
        check_number("beta", self.beta, at_least=0)


EXAMPLE = {
    "instruction": "Answer in one short sentence.",
    "max_steps": 24,
    "prompts_per_step": 4,
    "max_new_tokens": 48,
    "learning_rate": 2e-5,
}


@dataclass(frozen=True)
class Problem(Example):
    answer: str


def _read(path: str) -> list[tuple[str, str]]:
    return [
        (row.text("question", "problem", "prompt"), row.text("answer", "ground_truth", "solution"))
        for row in read_rows(path)
    ]


def _correct(trajectories: Sequence[Trajectory], problems: Sequence[Problem]) -> list[bool]:
    """A completion that the budget cut off is wrong, whatever it holds."""
    texts = [trajectory.text if trajectory.finished else "" for trajectory in trajectories]
    return math_correct(texts, [problem.answer for problem in problems])


class Recipe:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        train, held = (_read(config.data), None) if config.data else word_problems()
        held = _read(config.eval_data) if config.eval_data else held

        def problems(pairs: list[tuple[str, str]]) -> list[Problem]:
            return [Problem(f"{q} {config.instruction}".strip(), answer) for q, answer in pairs]

        parts = hold_out(run, problems(train), problems(held) if held else None)
        self.policy = Policy.load(config.model, run.accelerator.device)
        self.train = encode(run, self.policy, parts[0], "train")
        self.held = encode(run, self.policy, parts[1], "held_out")
        self.reference = None
        if config.beta:
            self.reference = Policy(copy.deepcopy(self.policy.model), self.policy.tokenizer)

    def stages(self) -> Iterator[Stage]:
        config = self.config
        stream = map(self.collect, batches(self.train, config.prompts_per_step, config.seed))
        steps = step_count(config, len(self.train))
        yield Stage("grpo", steps, config.learning_rate, stream, self.loss)

    def collect(self, prompts: list[tuple[Problem, Tokens]]) -> Batch:
        run, config = self.run, self.config
        rows = [prompt for prompt in prompts for _ in range(config.group_size)]
        mine = run.share(rows)
        trajectories = run.sample(self.policy, [tokens for _, tokens in mine])
        correct = _correct(trajectories, [problem for problem, _ in mine])
        lengths = [len(trajectory.completion) for trajectory in trajectories]
        finished = [trajectory.finished for trajectory in trajectories]
        # A group may span processes, so advantages come from the whole step.
        shaped = t2t_advantages(
            run.gather(correct),
            run.gather(lengths),
            [row // config.group_size for row in range(len(rows))],
            finished=run.gather(finished),
            max_length=config.max_new_tokens,
            min_length=config.min_length,
            alpha=config.alpha,
            scale=config.scale,
        )
        rewards, advantages = (run.share(values.tolist()) for values in shaped)
        units = [
            Unit((trajectory,), length, advantage, live=bool(advantage or config.beta))
            for trajectory, length, advantage in zip(trajectories, lengths, advantages, strict=True)
        ]
        metrics: Samples = {
            "reward": rewards,
            "accuracy": correct,
            "completions/mean_length": lengths,
            "completions/clipped_ratio": [not done for done in finished],
        }
        return Batch(units, metrics)

    def loss(self, units: Sequence[Unit], tokens: int) -> LossOutput:
        options: dict[str, Any] = {"temperature": self.config.temperature}
        ref = None
        if self.reference:
            with torch.no_grad():
                hidden, weight, targets, mask = head_input(self.reference, units)
                head = self.reference.head.options | options
                ref = linear_logprobs(hidden, weight, targets, mask=mask, **head).logprobs
        return grpo_loss(
            *head_input(self.policy, units),
            torch.tensor([unit.data for unit in units], device=self.policy.device),
            ref_logprobs=ref,
            beta=self.config.beta,
            normalizer=tokens,
            **self.policy.head.options | options,
        )

    def evaluate(self, moment: str) -> Samples:
        run, mine = self.run, self.run.share(self.held)
        with run.progress(f"evaluate {moment}", len(mine)) as advance:
            prompts = [tokens for _, tokens in mine]
            trajectories = run.sample(self.policy, prompts, evaluating=True, advance=advance)
        correct = run.gather(_correct(trajectories, [problem for problem, _ in mine]))
        trajectories = run.gather(trajectories)
        rows = zip(self.held, trajectories, correct, strict=True)
        run.append(
            f"eval-{moment}.jsonl",
            (
                {"prompt": p.prompt, "answer": p.answer, "completion": t.text, "correct": right}
                for (p, _), t, right in rows
            ),
        )
        return {
            "accuracy": correct,
            "mean_length": [len(trajectory.completion) for trajectory in trajectories],
            "finished": [trajectory.finished for trajectory in trajectories],
        }
