"""The recipe's example, and the stages that its settings choose."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rlkern.recipes.hybrid_dpo.config import HybridConfig
from rlkern.train.recipe import Recipe

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer


@dataclass(frozen=True)
class HybridDPO(HybridConfig, Recipe):
    EXAMPLE: ClassVar = {"max_new_tokens": 48, "epochs": 2, "learning_rate": 1e-5}

    def train(self, trainer: "Trainer") -> dict[str, Any]:
        from rlkern.recipes.hybrid_dpo.stages import BestExplanations, RankedDPO

        train, held = (Path(__file__).with_name(f"questions-{p}.jsonl") for p in ("train", "test"))
        dpo = RankedDPO(
            self.data or train, eval_data=self.eval_data or (None if self.data else held)
        )
        if not self.sft_epochs:
            return trainer.fit(dpo)
        dpo.evaluate_before = False
        return trainer.fit(
            BestExplanations(epochs=self.sft_epochs, learning_rate=self.sft_learning_rate), dpo
        )
