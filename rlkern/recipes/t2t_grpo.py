"""T2T-GRPO: sample a group a problem, check the answers, shape rewards by length, and update."""

from dataclasses import dataclass
from functools import partial

from rlkern.objectives.advantages import ABLATIONS, Shaping
from rlkern.options import InputError, option
from rlkern.recipes.grpo import GRPOConfig, evaluate_episodes, grpo_work
from rlkern.recipes.problems import ProblemConfig, Problems
from rlkern.recipes.word_problems import word_problems
from rlkern.train.data import Row
from rlkern.train.examples import encode, hold_out
from rlkern.train.loop import Result, Stage
from rlkern.train.run import Run


@dataclass(frozen=True)
class Config(ProblemConfig, GRPOConfig):
    alpha: float | None = option(
        None,
        "T2T's length shaping; 0 is plain GRPO (default: 0.2, or 0 with --reward)",
    )
    min_length: int = option(0, "the length at which shaping starts")
    ablation: str | None = option(None, f"leave out a part of T2T: {', '.join(ABLATIONS)}")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shaping() and self.ablation:
            raise InputError("ablation has no effect unless alpha is above 0")

    def shaping(self) -> Shaping | None:
        alpha = (0 if self.reward else Shaping.alpha) if self.alpha is None else self.alpha
        return (
            Shaping(self.max_new_tokens, self.min_length, alpha, self.ablation) if alpha else None
        )


EXAMPLE = {
    "instruction": "Answer in one short sentence.",
    "max_steps": 24,
    "prompts_per_step": 4,
    "max_new_tokens": 48,
    "learning_rate": 2e-5,
}


class Recipe:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        self.problems = problems = Problems(
            run, config, binary=not config.reward or bool(config.shaping())
        )
        if config.data:
            train, held = problems.read(config.data), None
        else:
            train, held = (
                [
                    problems.problem(Row("the example", {"question": q, "answer": a}))
                    for q, a in part
                ]
                for part in word_problems()
            )
        parts = hold_out(run, train, problems.read(config.eval_data) if config.eval_data else held)
        run.load_policy()
        self.train, self.held = encode(run, parts[0], "train"), encode(run, parts[1], "held_out")

    def stages(self) -> list[Stage]:
        run, config, play = self.run, self.config, self.problems.play
        return [
            Stage(
                "grpo", partial(grpo_work, run, config, "grpo", self.train, play, config.shaping())
            )
        ]

    def evaluate(self, moment: str) -> list[Result]:
        return evaluate_episodes(self.run, self.problems.play, self.held, moment)
