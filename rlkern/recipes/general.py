"""`rlkern train grpo`, `dpo` and `sft`: one algorithm on a user's data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlkern.algorithms.config import DPOConfig, GRPOConfig, TaskOptions
from rlkern.options import imported, option
from rlkern.train.config import StageConfig
from rlkern.train.recipe import Recipe

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer


@dataclass(frozen=True)
class GRPORecipe(TaskOptions, GRPOConfig, Recipe):
    def train(self, trainer: "Trainer") -> dict[str, Any]:
        from rlkern.algorithms.grpo import GRPO

        return trainer.fit(GRPO(**self.task()))


@dataclass(frozen=True)
class DPORecipe(DPOConfig, Recipe):
    def train(self, trainer: "Trainer") -> dict[str, Any]:
        from rlkern.algorithms.dpo import DPO

        return trainer.fit(DPO())


@dataclass(frozen=True)
class SFTRecipe(StageConfig, Recipe):
    tools: tuple[str, ...] = option((), "module:function for each tool to show the model")

    def train(self, trainer: "Trainer") -> dict[str, Any]:
        from rlkern.algorithms.sft import SFT

        return trainer.fit(SFT(tools=[imported("tool", name) for name in self.tools]))
