"""Scores an answer against a rubric, with a causal LM, a chat server or a Python function."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from pydantic import BaseModel, Field

from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import InputError, check_count, check_number, option
from rlkern.rewards.answerer import Judge
from rlkern.rewards.service import Endpoint, check_url, retried
from rlkern.rewards.verifier import LanguageModel, checked_ratings, named_function

KEY_VARIABLE = "RLKERN_JUDGE_API_KEY"
_REQUEST = (
    "Question: {question}\nAnswer: {explanation}\n\nRate how well the answer meets the criterion, "
    "from 1 (not at all) to 5 (fully). Reply with the number only."
)
_RATING = re.compile(r"[* ]*+(?:(?:rating|score)[*: ]*+)?([1-5])(?: ?/ ?5)?[*. ]*+", re.IGNORECASE)


@dataclass(frozen=True)
class RubricJudgeConfig:
    judge: str = option(DEFAULT_MODEL, "a causal LM, module:function, or a model at --judge-url")
    judge_url: str | None = option(
        None,
        f"an OpenAI-compatible server, ending in /v1; its key is read from {KEY_VARIABLE}",
        free=True,
    )
    judge_timeout: float = option(60.0, "seconds to wait for the judge's server", free=True)
    judge_retries: int = option(3, "further attempts after a judge call fails", free=True)
    judge_workers: int = option(8, "requests that the judge's server gets at once", free=True)

    def check(self) -> None:
        check_number("judge_timeout", self.judge_timeout, above=0)
        check_count("judge_retries", self.judge_retries, at_least=0)
        check_count("judge_workers", self.judge_workers)
        if self.judge_url is not None:
            check_url("judge_url", self.judge_url)


class _Message(BaseModel):
    content: str


class _Choice(BaseModel):
    message: _Message


class _Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


def _read_rating(reply: bytes) -> float:
    content = _Reply.model_validate_json(reply).choices[0].message.content
    last_line = content.strip().rpartition("\n")[2]  # a reasoning model thinks first
    if not (found := _RATING.fullmatch(last_line)):
        raise ValueError("the reply does not end in a line with a rating from 1 to 5")
    return float(found[1])


class _Server:
    def __init__(self, config: RubricJudgeConfig, url: str) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", key):  # httpx would quote the header in its own error
            raise InputError(f"{KEY_VARIABLE} holds a character that cannot be in a key")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = config.judge_timeout, config.judge_retries
        self.config = config
        self.endpoint = Endpoint("judge", url, "/chat/completions", *limits, headers)

    def _rate(self, question: str, answer: str) -> float:
        turn = {"role": "user", "content": _REQUEST.format(question=question, explanation=answer)}
        body = {"model": self.config.judge, "messages": [turn], "temperature": 0}
        return self.endpoint.post(body, _read_rating)

    def __call__(self, questions: Sequence[str], answers: Sequence[str]) -> list[float]:
        with ThreadPoolExecutor(self.config.judge_workers) as pool:
            return list(pool.map(self._rate, questions, answers))


def build_judge(config: RubricJudgeConfig, device: torch.device) -> Judge:
    """A judge takes lists of questions, criteria and answers, and gives scores from 0 to 1."""
    if not config.judge_url and (function := named_function(config.judge, "judge")):

        def called(*columns: Sequence[str]) -> list[float]:
            def attempt() -> list[float]:
                return checked_ratings(function(*columns), len(columns[0]), "judge", 0, 1)

            return retried(attempt, f"the judge {config.judge}", config.judge_retries)

        return called
    url = config.judge_url
    rate = _Server(config, url) if url else LanguageModel(config.judge, device, _REQUEST)

    def rated(
        questions: Sequence[str], criteria: Sequence[str], answers: Sequence[str]
    ) -> list[float]:
        asked = [f"{q}\nCriterion: {c}" for q, c in zip(questions, criteria, strict=True)]
        ratings = checked_ratings(rate(asked, answers), len(asked), "judge", 1, 5)
        return [(rating - 1) / 4 for rating in ratings]

    return rated
