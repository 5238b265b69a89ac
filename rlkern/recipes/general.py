"""`rlkern train grpo`, `dpo` and `sft`: one algorithm on a user's data."""

from dataclasses import dataclass
from typing import Any

from rlkern.algorithms import DPO, GRPO, SFT
from rlkern.algorithms.dpo import DPOConfig
from rlkern.algorithms.grpo import GRPOConfig
from rlkern.algorithms.task import TaskOptions
from rlkern.options import imported, option
from rlkern.train.config import StageConfig
from rlkern.train.trainer import Recipe, Trainer


@dataclass(frozen=True)
class GRPORecipe(TaskOptions, GRPOConfig, Recipe):
    def train(self, trainer: Trainer) -> dict[str, Any]:
        return trainer.fit(GRPO(**self.task()))


@dataclass(frozen=True)
class DPORecipe(DPOConfig, Recipe):
    def train(self, trainer: Trainer) -> dict[str, Any]:
        return trainer.fit(DPO())


@dataclass(frozen=True)
class SFTRecipe(StageConfig, Recipe):
    tools: tuple[str, ...] = option((), "module:function for each tool to show the model")

    def train(self, trainer: Trainer) -> dict[str, Any]:
        return trainer.fit(SFT(tools=[imported("tool", name) for name in self.tools]))
