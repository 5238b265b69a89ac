"""The DecomposeR recipe's settings."""

from dataclasses import dataclass

from rlkern.options import InputError, check_choice, check_count, check_number, option
from rlkern.recipes.grpo import GRPOConfig
from rlkern.recipes.research.protocol import ProtocolConfig
from rlkern.retrieval import RetrievalConfig
from rlkern.rewards.rubric_judge import RubricJudgeConfig
from rlkern.train.config import changed_default

STAGES = ("sft", "planner", "answerer")


@dataclass(frozen=True)
class Config(ProtocolConfig, RubricJudgeConfig, RetrievalConfig, GRPOConfig):
    group_size: int = changed_default("group_size", 6)
    max_new_tokens: int = changed_default("max_new_tokens", 1400)
    max_prompt_tokens: int = changed_default("max_prompt_tokens", 6000)
    top_k: int = changed_default("top_k", 5, RetrievalConfig)
    beta: float = option(0.001, "the planner's KL weight, to the model that its stage starts from")
    answerer_beta: float = option(0.005, "the answerer's KL weight")
    answerer_steps: int | None = option(
        None, "stop the answerer's stage before the planner's steps"
    )
    stages: str = option(",".join(STAGES), "the stages to run")
    sft_steps: int = option(60, "steps of the cold start, on template-built demonstrations")
    sft_learning_rate: float = option(2e-5, "the cold start's learning rate")
    embedding_model: str = option(
        "sentence-transformers/all-MiniLM-L6-v2", "the mean-pooled encoder of the rewards"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in (ProtocolConfig, RubricJudgeConfig, RetrievalConfig):
            part.check(self)
        for name in self.stage_names:
            check_choice("each of stages", name, STAGES)
        if self.stage_names != [name for name in STAGES if name in self.stage_names]:
            raise InputError(f"stages must be in the order {','.join(STAGES)}, each at most once")
        check_count("sft_steps", self.sft_steps)
        check_number("sft_learning_rate", self.sft_learning_rate, above=0)
        check_number("answerer_beta", self.answerer_beta, at_least=0)
        if self.answerer_steps is not None:
            check_count("answerer_steps", self.answerer_steps)

    @property
    def stage_names(self) -> list[str]:
        return [name.strip() for name in self.stages.split(",")]
