"""DecomposeR's reward for carrying out a plan. docs/methods.md has the formulas."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean, harmonic_mean
from typing import NamedTuple

from bm25s.stopwords import STOPWORDS_EN_PLUS

from rlkern.rewards.plans import NODE_ID, Plan
from rlkern.rewards.similarity import Embed, Rubric, Similarity, rubric_mean

Judge = Callable[[Sequence[str], Sequence[str], Sequence[str]], Sequence[float]]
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
    if not (own := sentences(output)):
        return 0.0
    scores, total = sim(key_points, own), 0.0
    for _ in key_points:
        row, column = divmod(int(scores.argmax()), len(own))
        total += scores[row, column].item()
        scores[row] = scores[:, column] = 0
    return total / len(key_points)


def _terms(own: Execution, judge: float, sim: Similarity) -> AnswererTerms:
    written = [(node.key_points, own.output(node.id)) for node in own.plan.aggregates]
    embedding = [_greedy_match(points, output, sim) for points, output in written] or [0]
    lexical = [fmean(_recall(p, output) for p in points) for points, output in written] or [0]
    shifted = [1 + (a + b) / 2 for a, b in zip(embedding, lexical, strict=True)]
    execution = harmonic_mean(shifted) - 1
    use = fmean([_recall(own.output(node.id), own.answer) for node in own.plan.branches] or [0])
    return AnswererTerms(
        reward=0.5 * execution + 0.25 * judge + 0.25 * use,
        answered=float(bool(own.answer)),
        execution=execution,
        embedding_match=fmean(embedding),
        lexical_match=fmean(lexical),
        judge=judge,
        use=use,
    )


def _judged(executions: Sequence[Execution], judge: Judge) -> list[float]:
    asked = [
        (own.question, rubric.description, own.answer)
        for own in executions
        if own.answer
        for rubric in own.rubrics
    ]
    scores = iter(judge(*map(list, zip(*asked, strict=True))) if asked else ())
    return [
        rubric_mean(own.rubrics, islice(scores, len(own.rubrics))) if own.answer else 0.0
        for own in executions
    ]


def answerer_rewards(
    executions: Sequence[Execution], embed: Embed, judge: Judge
) -> list[AnswererTerms]:
    """An execution with no final answer is not judged, and earns only its `execution` term."""

    def texts() -> Iterator[str]:
        for own in executions:
            for node in own.plan.aggregates:
                yield from (*node.key_points, *sentences(own.output(node.id)))

    sim, scores = Similarity(embed, texts()), _judged(executions, judge)
    return [_terms(own, score, sim) for own, score in zip(executions, scores, strict=True)]
