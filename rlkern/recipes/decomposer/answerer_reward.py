"""DecomposeR's reward for carrying out a plan. docs/methods.md has the formulas."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean, harmonic_mean
from typing import Any, NamedTuple

from bm25s.stopwords import STOPWORDS_EN_PLUS

from rlkern.recipes.decomposer.similarity import Embed, Rubric, Similarity, rubric_mean
from rlkern.rewards.plans import NODE_ID, Plan

Judge = Callable[[Sequence[str], Sequence[str], Sequence[str]], Sequence[float | None]]
LABEL = re.compile(rf"{NODE_ID}-R[0-9]{{1,4}}")  # a search node, and the rank of its result
_CITATION = re.compile(rf"\[{LABEL.pattern}(?:[,;] ?{LABEL.pattern})*+\]")
_STOPWORDS = frozenset(STOPWORDS_EN_PLUS)


class Execution(NamedTuple):
    question: str
    rubrics: Sequence[Rubric]
    plan: Plan
    outputs: Mapping[str, str]  # by node, the answer's too; one that was not written is absent

    def output(self, id: str) -> str:
        return without_citations(self.outputs.get(id, ""))

    @property
    def answer(self) -> str:
        return self.output(self.plan.answer.id)


class AnswererTerms(NamedTuple):
    reward: float
    answered: float
    execution: float
    embedding_match: float
    lexical_match: float
    judge: float
    use: float


def citations(text: str) -> list[str]:
    return [label for found in _CITATION.findall(text) for label in LABEL.findall(found)]


def without_citations(text: str) -> str:
    return _CITATION.sub(" ", text).strip()


def sentences(text: str) -> list[str]:
    parts = re.split(r"(?<=[.!?])\s|(?<=[\u3002\uff01\uff1f])|\n", text)
    return [" ".join(part.split()) for part in parts if re.search(r"\w", part)]


def content_words(text: str) -> list[str]:
    words = dict.fromkeys(re.findall(r"\w+", text.lower()))
    return [word for word in words if word not in _STOPWORDS]


def _recall(source: str, text: str) -> float:
    found = set(content_words(text))
    return fmean([word in found for word in content_words(source)] or [0])


def _greedy_match(key_points: Sequence[str], output: str, sim: Similarity) -> float:
    if not (written := sentences(output)):
        return 0.0
    scores, total = sim(key_points, written), 0.0
    for _ in key_points:
        row, column = divmod(int(scores.argmax()), len(written))
        total += scores[row, column].item()
        scores[row] = scores[:, column] = 0
    return total / len(key_points)


def _terms(carried: Execution, judge: float, sim: Similarity) -> AnswererTerms:
    written = [(node.key_points, carried.output(node.id)) for node in carried.plan.aggregates]
    embedding = [_greedy_match(points, output, sim) for points, output in written] or [0]
    lexical = [fmean(_recall(p, output) for p in points) for points, output in written] or [0]
    shifted = [1 + (a + b) / 2 for a, b in zip(embedding, lexical, strict=True)]
    execution = harmonic_mean(shifted) - 1
    use = fmean(
        [_recall(carried.output(node.id), carried.answer) for node in carried.plan.branches] or [0]
    )
    return AnswererTerms(
        reward=0.5 * execution + 0.25 * judge + 0.25 * use,
        answered=float(bool(carried.answer)),
        execution=execution,
        embedding_match=fmean(embedding),
        lexical_match=fmean(lexical),
        judge=judge,
        use=use,
    )


def _judged(executions: Sequence[Execution], judge: Judge) -> list[float | None]:
    asked = [
        (execution.question, rubric.description, execution.answer)
        for execution in executions
        if execution.answer
        for rubric in execution.rubrics
    ]
    scores = iter(judge(*map(list, zip(*asked, strict=True))) if asked else ())

    def mean(execution: Execution) -> float | None:
        rated: list[Any] = list(islice(scores, len(execution.rubrics)))
        return None if None in rated else rubric_mean(execution.rubrics, rated)

    return [mean(execution) if execution.answer else 0.0 for execution in executions]


def answerer_rewards(
    executions: Sequence[Execution], embed: Embed, judge: Judge
) -> list[AnswererTerms | None]:
    """An execution with no final answer is not judged, and earns only its `execution` term.

    One that the judge did not rate gets None.
    """

    def texts() -> Iterator[str]:
        for execution in executions:
            for node in execution.plan.aggregates:
                yield from (*node.key_points, *sentences(execution.output(node.id)))

    sim, scores = Similarity(embed, texts()), _judged(executions, judge)
    return [
        None if score is None else _terms(execution, score, sim)
        for execution, score in zip(executions, scores, strict=True)
    ]
