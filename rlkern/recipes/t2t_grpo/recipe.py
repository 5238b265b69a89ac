"""The recipe's settings, and its one stage."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rlkern.algorithms.config import MATH, GRPOConfig, TaskOptions
from rlkern.objectives.settings import ABLATIONS
from rlkern.options import InputError, option
from rlkern.recipes.t2t_grpo.example import word_problems
from rlkern.train.recipe import Recipe

if TYPE_CHECKING:
    from rlkern.recipes.t2t_grpo.shaping import LengthShaping
    from rlkern.train.trainer import Trainer


@dataclass(frozen=True)
class T2T(TaskOptions, GRPOConfig, Recipe):
    alpha: float | None = option(
        None, "T2T's length shaping; 0 is plain GRPO (default: 0.2, or 0 with --reward)"
    )
    min_length: int = option(0, "the length at which shaping starts")
    ablation: str | None = option(None, f"leave out a part of T2T: {', '.join(ABLATIONS)}")

    EXAMPLE: ClassVar = {
        "instruction": "Answer in one short sentence.",
        "max_steps": 24,
        "prompts_per_step": 4,
        "max_new_tokens": 48,
        "learning_rate": 2e-5,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shaping() and self.ablation:
            raise InputError("ablation has no effect unless alpha is above 0")

    def shaping(self) -> "LengthShaping | None":
        from rlkern.recipes.t2t_grpo.shaping import LengthShaping

        default = LengthShaping.alpha if self.reward in ((), (MATH,)) else 0
        if not (alpha := default if self.alpha is None else self.alpha):
            return None
        return LengthShaping(self.max_new_tokens, self.min_length, alpha, self.ablation)

    def train(self, trainer: "Trainer") -> dict[str, Any]:
        from rlkern.algorithms.grpo import GRPO

        train, held = (self.data, None) if self.data else word_problems()
        shaping, held = self.shaping(), self.eval_data or held  # type: ignore[assignment]
        stage = GRPO(train, eval_data=held, shaping=shaping, binary=bool(shaping), **self.task())
        return trainer.fit(stage)
