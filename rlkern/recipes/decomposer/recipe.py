"""The recipe's settings, and the stages that they choose."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rlkern.algorithms.config import GRPOConfig
from rlkern.options import InputError, check_choice, check_count, check_number, option
from rlkern.recipes.decomposer.example import machines
from rlkern.recipes.decomposer.judge_config import RubricJudgeConfig
from rlkern.recipes.decomposer.protocol import ProtocolConfig
from rlkern.recipes.steps import stage_steps
from rlkern.retrieval import RetrievalConfig
from rlkern.train.config import changed_default
from rlkern.train.recipe import Recipe

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer

STAGES = ("sft", "planner", "answerer")
_EMBEDDED_TOKENS = 256  # as sentence-transformers runs MiniLM


@dataclass(frozen=True)
class DecomposeR(ProtocolConfig, RubricJudgeConfig, RetrievalConfig, GRPOConfig, Recipe):
    group_size: int = changed_default(GRPOConfig, "group_size", 6)
    max_new_tokens: int = changed_default(GRPOConfig, "max_new_tokens", 1400)
    max_prompt_tokens: int = changed_default(GRPOConfig, "max_prompt_tokens", 6000)
    top_k: int = changed_default(RetrievalConfig, "top_k", 5)
    beta: float = option(0.001, "the planner's KL weight, to the model that its stage starts from")
    answerer_beta: float = option(0.005, "the answerer's KL weight")
    planner_steps: int | None = option(
        None, "the planner's steps, if fewer than --max-steps", free=True
    )
    answerer_steps: int | None = option(
        None, "stop the answerer's stage before the planner's steps", free=True
    )
    stages: str = option(",".join(STAGES), "the stages to run")
    sft_steps: int = option(60, "steps of the cold start, on template-built demonstrations")
    sft_learning_rate: float = option(2e-5, "the cold start's learning rate")
    embedding_model: str = option(
        "sentence-transformers/all-MiniLM-L6-v2", "the mean-pooled encoder of the rewards"
    )

    EXAMPLE: ClassVar = {
        "plan_instruction": "Plan the research as JSON.",
        "review_instruction": "Keep or revise?",
        "answer_instruction": "Do the tasks and cite results.",
        "top_k": 1,
        "snippet_words": 12,
        "fetch_words": 24,
        "max_new_tokens": 256,
        "prompts_per_step": 4,
        "group_size": 4,
        "sft_learning_rate": 3e-4,
        "learning_rate": 5e-6,
        "schedule": "linear",
        "temperature": 0.8,
        "sft_steps": 32,
        "planner_steps": 6,
        "answerer_steps": 2,
    }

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
        self.check_counts(["planner_steps", "answerer_steps"])
        if self.instruction:
            raise InputError("this recipe has --plan-instruction and two more for --instruction")

    @property
    def stage_names(self) -> list[str]:
        return [name.strip() for name in self.stages.split(",")]

    def train(self, trainer: "Trainer") -> dict[str, Any]:
        """The results called `before` are taken after the cold start, if another stage follows."""
        from rlkern.recipes.decomposer.judge import build_judge
        from rlkern.recipes.decomposer.stages import Answerer, ColdStart, Desk, Planner, Research
        from rlkern.retrieval.corpus import retrievers_for
        from rlkern.rewards.embeddings import Embedder

        names, device = self.stage_names, trainer.ranks.device
        rows, held, passages = (self.data, None, None) if self.data else machines()
        if trainer.folder.first_format == 2:  # such a run chose its own held-out rows
            held = None
        retrievers = retrievers_for(trainer, self, passages)
        embed = Embedder(self.embedding_model, device, _EMBEDDED_TOKENS)
        judge = build_judge(self, device) if "answerer" in names else None
        desk, held_out_desk = (Desk(self, r, self.top_k, embed, judge) for r in retrievers)
        steps = stage_steps(trainer, "sft_steps") if "sft" in names else None
        cold_start = ColdStart(desk, max_steps=steps, learning_rate=self.sft_learning_rate)
        cold_start.evaluate_before = names == ["sft"]
        steps = stage_steps(trainer, "planner_steps")
        stages = (
            cold_start,
            Planner(desk, max_steps=steps),
            Answerer(desk, self.answerer_steps, max_steps=steps, beta=self.answerer_beta),
        )
        chosen = [stage for stage in stages if stage.name in names]
        research = Research(held_out_desk, rows, eval_data=self.eval_data or held)
        return trainer.fit(chosen, evaluated_by=research)
