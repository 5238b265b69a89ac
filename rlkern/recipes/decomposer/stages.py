"""The cold start, GRPO on the planner and on the answerer, and the evaluation of both."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from rlkern.algorithms.episodes import held_out_share, play, result
from rlkern.algorithms.grpo import GRPO
from rlkern.algorithms.sft import SFT
from rlkern.messages import Prompt
from rlkern.options import InputError
from rlkern.recipes.decomposer.answerer_reward import AnswererTerms, Judge, answerer_rewards
from rlkern.recipes.decomposer.answering import Answering
from rlkern.recipes.decomposer.demonstrations import demonstrations
from rlkern.recipes.decomposer.planner_reward import planner_rewards
from rlkern.recipes.decomposer.planning import Planning
from rlkern.recipes.decomposer.protocol import ProtocolConfig
from rlkern.recipes.decomposer.questions import read_question
from rlkern.recipes.decomposer.similarity import Embed
from rlkern.retrieval import Retriever
from rlkern.rewards.plans import MAX_NODES
from rlkern.rollout.env import Episode
from rlkern.rollout.runner import derived_seed
from rlkern.rollout.trajectory import Span, Trajectory
from rlkern.train.data import Row
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example, batch_of

_UNANSWERED = (*AnswererTerms._fields, "cited", "made_up_citations")


@dataclass(frozen=True)
class Desk:
    """What a researcher works with, and the two rewards."""

    protocol: ProtocolConfig
    retriever: Retriever
    top_k: int
    embed: Embed
    judge: Judge | None  # None if no answer is to be scored

    def planning(self, row: dict[str, Any]) -> Planning:
        return Planning(row, self.protocol, self.retriever, self.top_k)

    def planner(self, environments: Sequence[Planning], rubrics: Sequence[Any]) -> list[float]:
        terms = planner_rewards([env.plan for env in environments], rubrics, self.embed)
        for env, found in zip(environments, terms, strict=True):
            _note(env, "planner", found._asdict())
        return [found.reward for found in terms]

    def answerer(self, environments: Sequence[Answering]) -> list[float | None]:
        assert self.judge, "answers are played only where the answerer's stage runs"
        terms = answerer_rewards([env.execution() for env in environments], self.embed, self.judge)
        for env, found in zip(environments, terms, strict=True):
            _note(env, "answerer", found._asdict() if found else {})
        return [found.reward if found else None for found in terms]


def _note(env: Planning | Answering, role: str, terms: dict[str, float]) -> None:
    env.episode.metrics |= {f"{role}/{k}": v for k, v in (terms | env.counts()).items()}
    env.episode.log |= env.shown_in_log()


class Planner(GRPO):
    name = "planner"

    def __init__(self, desk: Desk, data: Any = None, **settings: Any) -> None:
        super().__init__(data, desk.planner, env=desk.planning, **settings)
        self.desk = desk

    def columns(self, row: Row) -> dict[str, Any]:
        return read_question(row)

    def read(self, row: Row) -> Example:
        example = super().read(row)
        example.asked = Prompt.of(example.columns["question"])
        return example


class Answerer(GRPO):
    """Carries out valid plans, sampled once from the policy that the stage starts from."""

    name, shuffled = "answerer", True

    def __init__(self, desk: Desk, most_steps: int | None = None, **settings: Any) -> None:
        env = lambda row: Answering(row["planning"])  # noqa: E731
        super().__init__(None, desk.answerer, env=env, max_turns=MAX_NODES, **settings)
        self.desk, self.most_steps = desk, most_steps

    def example(self, question: Example, planning: Planning) -> Example:
        prompt = question.prompt.with_question(Answering(planning).prompt())
        (tokens,) = self.trainer.policy.chat.prompts([prompt])
        return Example(prompt, {"planning": planning}, tokens=tokens)

    def prepare(self) -> None:
        super().prepare()
        self.steps = min(self.steps, self.most_steps or self.steps)
        trainer, count = (
            self.trainer,
            min(len(self.examples), self.steps * self.config.prompts_per_step),
        )
        questions = batch_of(self.examples, count, trainer.config.seed, 0)

        def turns() -> list[list[str]]:
            mine = held_out_share(self, questions)
            envs: list[Any] = play(
                self, self.desk.planning, *mine, self.config.temperature, "plans"
            )
            return trainer.ranks.gather(env.turns if env.plan else [] for env in envs)

        kept = trainer.folder.kept("plans", turns, lambda plans: len(plans) >= count)
        if not (valid := [(q, texts) for q, texts in zip(questions, kept, strict=False) if texts]):
            raise InputError(
                f"none of {count} plans is valid, so the answerer has nothing to train on; "
                "start a run with the sft stage, or with more --sft-steps or --max-new-tokens"
            )
        trainer.notes["answerer_plans"] = {"sampled": count, "valid": len(valid)}
        plannings = [self.desk.planning(question.columns) for question, _ in valid]
        for texts in zip(*(texts for _, texts in valid), strict=True):
            Planning.advance(plannings, texts)
        self.examples = list(map(self.example, (question for question, _ in valid), plannings))

    def preview(self) -> list[tuple[str, Trajectory]]:
        return []  # it needs a trained planner


class Research(Planner):
    """The evaluation: plans, and then answers if there is a judge. `reward` is the planner's."""

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        (mine, seeds), temperature = (
            held_out_share(self, examples),
            self.config.held_out_temperature,
        )
        plannings: list[Any] = self.episodes(mine, seeds, temperature, "evaluate")
        results = [result(env.episode, {"reward": env.episode.reward}) for env in plannings]
        if self.desk.judge:
            (answerer := Answerer(self.desk)).attach(self.trainer)
            rows = [row for row, env in enumerate(plannings) if env.plan]
            planned = [answerer.example(mine[row], plannings[row]) for row in rows]
            envs = answerer.episodes(planned, [derived_seed(seeds[r]) for r in rows], temperature)
            answers = {row: env.episode for row, env in zip(rows, envs, strict=True)}
            results = [
                _joined(found, plannings[i].episode, answers.get(i))
                for i, found in enumerate(results)
            ]
        return self.trainer.ranks.gather(results)


def _joined(found: Result, planned: Episode, answered: Episode | None) -> Result:
    """With no valid plan there is no answer, and each of its terms is 0."""
    if answered is None:
        return Result(found.metrics | {f"answerer/{name}": 0.0 for name in _UNANSWERED}, found.log)
    first, second = planned.trajectory, answered.trajectory
    handover = Span(answered.prompt.messages[-1]["content"], "environment")
    spans = (*first.spans, handover, *second.spans)
    lengths = {"mean_length": first.length + second.length, "finished": second.finished}
    text = "\n".join(span.text for span in spans)
    log = answered.log | found.log | {"spans": [s._asdict() for s in spans], "completion": text}
    return Result(found.metrics | answered.metrics | lengths, log)


class ColdStart(SFT):
    def __init__(self, desk: Desk, **settings: Any) -> None:
        super().__init__(**settings)
        self.desk = desk

    def trajectories(self) -> list[Trajectory]:
        trainer, seed = self.trainer, self.trainer.config.seed
        questions = batch_of(
            self.examples, self.config.max_steps * self.config.prompts_per_step, seed, 0
        )
        shown = demonstrations([self.desk.planning(q.columns) for q in questions], Random(seed))
        examples = [
            Example(question.prompt.with_question(prompt), {}, replies=(turns,))
            for question, (prompt, turns) in zip(questions, shown, strict=True)
        ]
        examples = self.encode(examples, "demonstrations")
        trainer.notes["demonstrations"]["source"] = "template-built"
        trainer.screen.say(f"The cold start uses {len(examples)} template-built demonstrations.")
        return [example.trajectories[0] for example in examples]
