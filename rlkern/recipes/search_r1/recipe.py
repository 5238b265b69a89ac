"""The recipe's settings, and the stages that they choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from rlkern.algorithms.config import GRPOConfig
from rlkern.options import InputError, check_count, check_number, option
from rlkern.recipes.search_r1.example import town_facts
from rlkern.recipes.steps import stage_steps
from rlkern.retrieval import RetrievalConfig
from rlkern.rewards.search import SearchWeights
from rlkern.train.config import changed_default
from rlkern.train.recipe import Recipe

if TYPE_CHECKING:
    from rlkern.recipes.t2t_grpo.shaping import LengthShaping
    from rlkern.train.trainer import Trainer


@dataclass(frozen=True)
class SearchR1(RetrievalConfig, GRPOConfig, Recipe):
    group_size: int = changed_default(GRPOConfig, "group_size", 5)
    max_new_tokens: int = changed_default(GRPOConfig, "max_new_tokens", 500)
    max_turns: int = option(4, "turns that may search; one more may only answer")
    max_observation_tokens: int = option(500, "the passages of one search are cut to this")
    outcome_reward: bool = option(True, "reward an exact match")
    format_weight: float = option(0.2, "the format reward; 0 turns it off")
    retrieval_weight: float = option(0.0, "the reward for retrieving a gold answer")
    alpha: float = option(0.0, "the strength of T2T's shaping on the model's own tokens")
    sft_steps: int = option(0, "cold-start steps on template-built demonstrations")
    sft_learning_rate: float = option(5e-5, "the learning rate of those steps")
    grpo_steps: int | None = option(None, "GRPO's steps, if fewer than --max-steps", free=True)

    EXAMPLE: ClassVar = {
        "sft_steps": 8,
        "sft_learning_rate": 1e-4,
        "max_steps": 10,
        "prompts_per_step": 4,
        "max_new_tokens": 48,
        "max_turns": 1,
        "top_k": 1,
        "learning_rate": 2e-5,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()
        check_count("max_observation_tokens", self.max_observation_tokens, at_least=self.top_k)
        check_count("sft_steps", self.sft_steps, at_least=0)
        self.check_counts(["grpo_steps"])
        check_number("sft_learning_rate", self.sft_learning_rate, above=0)
        self.shaping()
        if self.weights() == SearchWeights(0, 0, False):
            raise InputError("the outcome, format and retrieval rewards are all off")
        if self.alpha and not self.outcome_reward:
            raise InputError("alpha shapes the outcome reward, which is off")

    def weights(self) -> SearchWeights:
        return SearchWeights(self.format_weight, self.retrieval_weight, self.outcome_reward)

    def shaping(self) -> "LengthShaping | None":
        from rlkern.recipes.t2t_grpo.shaping import LengthShaping

        budget = self.max_new_tokens * (self.max_turns + 1)
        return LengthShaping(budget, 0, self.alpha) if self.alpha else None

    def train(self, trainer: "Trainer") -> dict[str, Any]:
        from rlkern.recipes.search_r1.env import Library, SearchEnv
        from rlkern.recipes.search_r1.stages import ColdStart, Search
        from rlkern.retrieval.corpus import retrievers_for

        corpus, train, held, demonstrations = (
            (None, self.data, None, {})
            if self.data
            else town_facts(asides=trainer.folder.first_format > 2)
        )
        training, evaluating = (
            Library(retriever, self.top_k, self.max_observation_tokens)
            for retriever in retrievers_for(trainer, self, corpus)
        )

        def search(environments: Sequence[SearchEnv]) -> list[float]:
            return [env.reward(self.weights()) for env in environments]

        env, steps = partial(SearchEnv, library=training), stage_steps(trainer, "grpo_steps")
        stages: list[Any] = [Search(None, search, env=env, shaping=self.shaping(), max_steps=steps)]
        if self.sft_steps:
            steps, rate = stage_steps(trainer, "sft_steps"), self.sft_learning_rate
            stages.insert(
                0, ColdStart(training, demonstrations, max_steps=steps, learning_rate=rate)
            )
        env = partial(SearchEnv, library=evaluating)
        return trainer.fit(
            stages, evaluated_by=Search(train, search, env=env, eval_data=self.eval_data or held)
        )
