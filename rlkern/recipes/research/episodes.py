"""Plays the planner's and the answerer's episodes with the policy, and scores them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlkern.models.prefixes import Tokens
from rlkern.models.text import encode_prompt
from rlkern.recipes.grpo import Episode
from rlkern.recipes.research.answering import Answering
from rlkern.recipes.research.config import Config
from rlkern.recipes.research.planning import Planning, advance
from rlkern.recipes.research.questions import Question
from rlkern.retrieval import Retriever
from rlkern.rewards.answerer import AnswererTerms, Execution, Judge, answerer_rewards
from rlkern.rewards.planner import planner_rewards
from rlkern.rewards.similarity import Embed
from rlkern.rollout.rollouts import Rollouts, derived_seed
from rlkern.rollout.trajectory import Span, Trajectory
from rlkern.train.job import Job

Asked = tuple[Question, Tokens]
Planned = tuple[Question, Planning]
_UNANSWERED = dict.fromkeys((*AnswererTerms._fields, "cited", "made_up_citations"), 0.0)


def _episode(role: str, own: Trajectory, scores: dict[str, float], **shown: Any) -> Episode:
    shown |= {"completion": own.text, "spans": [span._asdict() for span in own.spans]}
    named = {f"{role}/{name}": value for name, value in scores.items()}
    return Episode((own,), scores["reward"], named, shown)


def _planner_episode(
    question: Question, planning: Planning, own: Trajectory, terms: dict[str, float]
) -> Episode:
    plan = planning.plan
    counts = {
        "searches": len(plan.searches) if plan else 0,
        "revised": plan not in (None, planning.draft),
        "fetches": len(planning.fetched),
    }
    shown: dict[str, Any] = {"plan": plan.model_dump(mode="json")} if plan else {}
    shown = shown or {"error": planning.error or "a turn did not end within its tokens"}
    return _episode("planner", own, terms | counts, prompt=question.prompt, **shown)


def _answerer_episode(answering: Answering, own: Trajectory, terms: dict[str, float]) -> Episode:
    cited = answering.cited()
    sources = {label: passage.id for label, passage in cited.items() if passage}
    counts = {"cited": bool(sources), "made_up_citations": len(cited) - len(sources)}
    shown = {"answer": answering.answer, "sources": sources}
    plan = answering.plan.model_dump(mode="json")
    return _episode("answerer", own, terms | counts, prompt=answering.prompt, plan=plan, **shown)


def _joined(planner: Episode, answerer: Episode | None) -> Episode:
    """With no valid plan there is no answer, and each of its terms is 0."""
    if answerer is None:
        zeros = {f"answerer/{name}": value for name, value in _UNANSWERED.items()}
        return replace(planner, scores=planner.scores | zeros)
    handover = Span(answerer.shown["prompt"], "environment")._asdict()
    spans = [*planner.shown["spans"], handover, *answerer.shown["spans"]]
    shown = answerer.shown | planner.shown
    shown |= {"spans": spans, "completion": "\n".join(span["text"] for span in spans)}
    trajectories = planner.trajectories + answerer.trajectories
    return Episode(trajectories, planner.reward, planner.scores | answerer.scores, shown)


@dataclass(frozen=True)
class Researcher:
    job: Job
    config: Config
    retriever: Retriever
    embed: Embed
    judge: Judge | None  # None if no answer is to be scored

    def _converse(
        self,
        rollouts: Rollouts,
        prompts: Sequence[Tokens],
        seeds: Sequence[int],
        reply: Callable[[list[int], list[str]], Sequence[str | None]],
    ) -> list[Trajectory]:
        """A turn that runs out of tokens is not read, and ends its episode."""

        def respond(turn: int, going: dict[int, Trajectory]) -> dict[int, str]:
            rows = [row for row, own in going.items() if own.finished]
            replies = reply(rows, [going[row].turns[-1] for row in rows])
            return {row: text for row, text in zip(rows, replies, strict=True) if text}

        budget = self.config.max_new_tokens
        return rollouts.sample(prompts, seeds, budget, respond=respond, chat=True)

    def advance(self, plannings: Sequence[Planning], texts: Sequence[str]) -> list[str | None]:
        with self.job.phase("search"):
            return advance(plannings, texts, self.retriever, self.config.top_k)

    def _plan(
        self, rollouts: Rollouts, items: Sequence[Asked], seeds: Sequence[int]
    ) -> tuple[list[Episode], list[Planning]]:
        questions, plannings = [own for own, _ in items], [Planning(self.config) for _ in items]
        trajectories = self._converse(
            rollouts,
            [tokens for _, tokens in items],
            seeds,
            lambda rows, texts: self.advance([plannings[row] for row in rows], texts),
        )
        with self.job.phase("reward"):
            plans, rubrics = [own.plan for own in plannings], [own.rubrics for own in questions]
            terms = [own._asdict() for own in planner_rewards(plans, rubrics, self.embed)]
        return list(map(_planner_episode, questions, plannings, trajectories, terms)), plannings

    def plan(
        self, rollouts: Rollouts, items: Sequence[Asked], seeds: Sequence[int]
    ) -> list[Episode]:
        return self._plan(rollouts, items, seeds)[0]

    def answer(
        self, rollouts: Rollouts, items: Sequence[Planned], seeds: Sequence[int]
    ) -> list[Episode]:
        assert self.judge, "answers are played only where the answerer's stage runs"
        answerings = [Answering(question.text, planning) for question, planning in items]
        trajectories = self._converse(
            rollouts,
            [tuple(encode_prompt(rollouts.policy.tokenizer, own.prompt)) for own in answerings],
            seeds,
            lambda rows, texts: list(map(Answering.respond, (answerings[r] for r in rows), texts)),
        )
        executions = [
            Execution(question.text, question.rubrics, own.plan, own.outputs)
            for (question, _), own in zip(items, answerings, strict=True)
        ]
        with self.job.phase("reward"):
            terms = [own._asdict() for own in answerer_rewards(executions, self.embed, self.judge)]
        return list(map(_answerer_episode, answerings, trajectories, terms))

    def research(
        self, rollouts: Rollouts, items: Sequence[Asked], seeds: Sequence[int]
    ) -> list[Episode]:
        """Plans, and then answers if there is a judge. `reward` is the planner's."""
        episodes, plannings = self._plan(rollouts, items, seeds)
        episodes = [replace(own, scores={"reward": own.reward} | own.scores) for own in episodes]
        if not self.judge:
            return episodes
        rows = [row for row, own in enumerate(plannings) if own.plan]
        planned = [(items[row][0], plannings[row]) for row in rows]
        answers = self.answer(rollouts, planned, [derived_seed(seeds[row]) for row in rows])
        by_row = dict(zip(rows, answers, strict=True))
        return [_joined(own, by_row.get(row)) for row, own in enumerate(episodes)]
