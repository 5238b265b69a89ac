"""The settings of the judges and of the DPO stage."""

from dataclasses import dataclass

from rlkern.algorithms.config import DPOConfig
from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import check_choice, check_count, check_number, option
from rlkern.rewards.explanations import REWARDS
from rlkern.train.config import GroupConfig, changed_default

_INSTRUCTION = "Explain in one or two sentences why this answer is correct."


@dataclass(frozen=True)
class JudgeConfig:
    nli_model: str = option("cross-encoder/nli-deberta-v3-small", "the NLI model of the reward")
    second_nli_model: str = option(
        "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", "used only to evaluate; '' for none"
    )
    verifier: str = option(DEFAULT_MODEL, "a causal LM, a reward model, or module:function")


@dataclass(frozen=True)
class HybridConfig(JudgeConfig, GroupConfig, DPOConfig):
    group_size: int = changed_default(GroupConfig, "group_size", 3)
    max_new_tokens: int = changed_default(GroupConfig, "max_new_tokens", 300)
    temperature: float = changed_default(GroupConfig, "temperature", 0.7)
    top_p: float = changed_default(GroupConfig, "top_p", 0.9)
    learning_rate: float = changed_default(DPOConfig, "learning_rate", 5e-6)
    sft_weight: float = changed_default(DPOConfig, "sft_weight", 0.2)
    instruction: str = option(_INSTRUCTION, "follows each question, but not a ready-made pair's")
    reward: str = option("additive", f"{', '.join(REWARDS)} or auto")
    min_gap: float = option(0.05, "the least difference in reward that makes a pair")
    balance: bool = option(True, "keep the pairs from favouring length, or restating the answer")
    max_questions: int | None = option(None, "sample candidates for at most this many")
    sft_epochs: int = option(0, "passes over the data's own explanations, before DPO")
    sft_learning_rate: float = option(2e-5, "the learning rate of those passes")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("reward", self.reward, ("auto", *REWARDS))
        check_number("min_gap", self.min_gap, at_least=0)
        check_number("sft_learning_rate", self.sft_learning_rate, above=0)
        check_count("sft_epochs", self.sft_epochs, at_least=0)
        self.check_counts(["max_questions"])
