"""DecomposeR: a cold start, then GRPO on research plans, then GRPO on carrying them out."""

from dataclasses import replace
from random import Random

from rlkern.options import InputError
from rlkern.recipes.grpo import evaluate_episodes, grpo_work, play_all
from rlkern.recipes.research.config import Config
from rlkern.recipes.research.demonstrations import demonstrations
from rlkern.recipes.research.episodes import Planned, Researcher
from rlkern.recipes.research.example import machines
from rlkern.recipes.research.planning import Planning
from rlkern.recipes.research.questions import Question, read_question
from rlkern.recipes.stages import sft_work, written
from rlkern.retrieval import build_retrievers
from rlkern.retrieval.corpus import read_corpus
from rlkern.rewards.embeddings import Embedder
from rlkern.rewards.rubric_judge import build_judge
from rlkern.train.data import read_rows
from rlkern.train.examples import batch_of, digest, encode, hold_out, step_count
from rlkern.train.loop import Result, Stage, Work
from rlkern.train.run import Run

EXAMPLE = {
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
    "learning_rate": 3e-5,
    "schedule": "linear",
    "temperature": 0.8,
    "sft_steps": 48,
    "max_steps": 16,
    "answerer_steps": 3,
}
_EMBEDDED_TOKENS = 256  # as sentence-transformers runs MiniLM


class Recipe:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        if config.data:
            train, passages = self._read(config.data), None
        else:
            rows, passages = machines()
            train = [read_question(row, config) for row in rows]
        passages = read_corpus(config.corpus) if config.corpus else passages
        digest(run, "corpus", passages or ())
        parts = hold_out(run, train, self._read(config.eval_data) if config.eval_data else None)
        retrievers = build_retrievers(config, passages, run.device, config.seed)
        embed = Embedder(config.embedding_model, run.device, _EMBEDDED_TOKENS)
        judge = build_judge(config, run.device) if "answerer" in config.stage_names else None
        self.trainee, self.evaluated = (
            Researcher(run, config, r, embed, judge) for r in retrievers
        )
        run.load_policy()
        self.train, self.held = encode(run, parts[0], "train"), encode(run, parts[1], "held_out")

    def _read(self, source: str) -> list[Question]:
        return [read_question(row, self.config) for row in read_rows(source, self.config.columns)]

    def _cold_start(self) -> Work:
        run, config, policy = self.run, self.config, self.run.policy
        count = config.sft_steps * config.prompts_per_step
        questions = [own.text for own, _ in batch_of(self.train, count, config.seed, 0)]
        shown = demonstrations(questions, config, self.trainee.advance, Random(config.seed))
        trajectories = [
            written(policy, prompt, *own.spans, chat=True)
            for own, prompt in encode(run, shown, "demonstrations")
        ]
        run.notes["demonstrations"]["source"] = "template-built"
        run.say(f"The cold start uses {len(trajectories)} template-built demonstrations.")
        return sft_work(run, trajectories, config.sft_steps, config.sft_learning_rate)

    def _planner(self) -> Work:
        return grpo_work(self.run, self.config, "planner", self.train, self.trainee.plan)

    def _plans(self, count: int) -> list[Planned]:
        """The valid ones of `count` plans, by the policy as it is now."""
        run, config = self.run, self.config
        items = batch_of(self.train, count, config.seed, 0)

        def turns() -> list[list[str]]:
            episodes = play_all(run, self.trainee.plan, items, config.temperature, "plans")
            return [own.trajectories[0].turns if "plan" in own.shown else [] for own in episodes]

        kept = zip(items, run.kept("plans", turns), strict=True)
        if not (valid := [(question, own) for (question, _), own in kept if own]):
            raise InputError(
                f"none of {count} plans is valid, so the answerer has nothing to train on; "
                "start a run with the sft stage, or with more --sft-steps or --max-new-tokens"
            )
        run.notes["answerer_plans"] = {"sampled": count, "valid": len(valid)}
        plannings = [Planning(config) for _ in valid]
        for texts in zip(*(own for _, own in valid), strict=True):
            self.trainee.advance(plannings, texts)
        return list(zip((question for question, _ in valid), plannings, strict=True))

    def _answerer(self) -> Work:
        config = self.config
        steps = step_count(config, len(self.train), config.updates_per_rollout)
        steps = min(steps, config.answerer_steps or steps)
        plans = self._plans(min(len(self.train), steps * config.prompts_per_step))
        config = replace(config, max_steps=steps, beta=config.answerer_beta)
        return grpo_work(self.run, config, "answerer", plans, self.trainee.answer)

    def stages(self) -> list[Stage]:
        """The results called `before` are taken after the cold start, if another stage follows."""
        names = self.config.stage_names
        stages = [
            Stage("sft", self._cold_start, "before" if names == ["sft"] else None),
            Stage("planner", self._planner),
            Stage("answerer", self._answerer, "after-planner" if "planner" in names else "before"),
        ]
        return [stage for stage in stages if stage.name in names]

    def evaluate(self, moment: str) -> list[Result]:
        return evaluate_episodes(self.run, self.evaluated.research, self.held, moment)
