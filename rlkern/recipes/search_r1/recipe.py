"""The recipe's settings, its cold start and its GRPO stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from rlkern.algorithms import GRPO, SFT
from rlkern.algorithms.grpo import GRPOConfig
from rlkern.messages import Prompt
from rlkern.options import InputError, check_count, check_number, option
from rlkern.recipes.search_r1.env import Library, SearchEnv
from rlkern.recipes.search_r1.example import town_facts
from rlkern.recipes.t2t_grpo.shaping import LengthShaping
from rlkern.retrieval import RetrievalConfig
from rlkern.retrieval.corpus import retrievers_for
from rlkern.rewards.search import SearchWeights
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.config import changed_default
from rlkern.train.data import Row, read_prompt
from rlkern.train.examples import Example, batch_of
from rlkern.train.trainer import Recipe, Trainer

_ANSWERS = ("golden_answers", "reward_model.ground_truth.target", "answers", "answer")


class Search(GRPO):
    def columns(self, row: Row) -> dict[str, Any]:
        answers, prompt = row.texts(*_ANSWERS), read_prompt(row, "prompt", "question")
        question = prompt.messages[-1]["content"]
        if not prompt.plain:
            question = (
                row.text("question") if row.has("question") else question.rpartition("Question:")[2]
            )
        return {"prompt": prompt.written, "question": question.strip(), "answers": answers}

    def read(self, row: Row) -> Example:
        example = super().read(row)
        example.asked = Prompt.of(example.columns["question"])
        return example


class ColdStart(SFT):
    """Each demonstration searches for the question as asked, and then gives the gold answer."""

    evaluate_before = False

    def __init__(self, library: Library, **settings: Any) -> None:
        super().__init__(**settings)
        self.library = library

    def trajectories(self) -> list[Trajectory]:
        trainer, config = self.trainer, self.config
        count = min(len(self.examples), config.max_steps * config.prompts_per_step)
        examples = batch_of(self.examples, count, trainer.config.seed, 0)
        blocks = self.library.blocks(trainer.policy.chat, [e.columns["question"] for e in examples])
        trainer.notes["cold_start"] = {"demonstrations": count, "source": "template-built"}
        return list(map(self._demonstration, examples, blocks))

    def _demonstration(self, example: Example, block: str) -> Trajectory:
        policy, chat = self.trainer.policy, self.trainer.policy.chat
        question, answer = map(
            chat.defused, (example.columns["question"], example.columns["answers"][0])
        )
        opened = "" if chat.opening(example.tokens) else "<think>"
        search = f"{opened}I will look it up.</think>\n<search>{question}</search>"
        finish = f"<think>Now I can answer.</think>\n<answer>{answer}</answer>"
        tokens = partial(chat.text, trusted=True)
        trajectory = Trajectory(example.tokens).wrote(tokens(search), search, "text")
        trajectory = trajectory.observed(tokens(block), block).wrote(tokens(finish), finish, "text")
        return trajectory.within(policy.max_positions)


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

    EXAMPLE: ClassVar = {
        "sft_steps": 6,
        "max_steps": 10,
        "prompts_per_step": 4,
        "max_new_tokens": 48,
        "max_turns": 1,
        "top_k": 1,
        "learning_rate": 1e-5,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()
        check_count("max_observation_tokens", self.max_observation_tokens, at_least=self.top_k)
        check_count("sft_steps", self.sft_steps, at_least=0)
        check_number("sft_learning_rate", self.sft_learning_rate, above=0)
        self.shaping()
        if self.weights() == SearchWeights(0, 0, False):
            raise InputError("the outcome, format and retrieval rewards are all off")
        if self.alpha and not self.outcome_reward:
            raise InputError("alpha shapes the outcome reward, which is off")

    def weights(self) -> SearchWeights:
        return SearchWeights(self.format_weight, self.retrieval_weight, self.outcome_reward)

    def shaping(self) -> LengthShaping | None:
        budget = self.max_new_tokens * (self.max_turns + 1)
        return LengthShaping(budget, 0, self.alpha) if self.alpha else None

    def train(self, trainer: Trainer) -> dict[str, Any]:
        corpus, train, held = (None, self.data, None) if self.data else town_facts()
        training, evaluating = (
            Library(retriever, self.top_k, self.max_observation_tokens)
            for retriever in retrievers_for(trainer, self, corpus)
        )

        def search(environments: Sequence[SearchEnv]) -> list[float]:
            return [env.reward(self.weights()) for env in environments]

        stages: list[Any] = [
            Search(rewards=search, env=partial(SearchEnv, library=training), shaping=self.shaping())
        ]
        if self.sft_steps:
            sft = {"max_steps": self.sft_steps, "learning_rate": self.sft_learning_rate}
            stages.insert(0, ColdStart(training, **sft))
        env = partial(SearchEnv, library=evaluating)
        return trainer.fit(
            stages, evaluated_by=Search(train, search, env=env, eval_data=self.eval_data or held)
        )
