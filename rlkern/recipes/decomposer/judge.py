"""Scores an answer against a rubric, with a causal LM, a chat server or a Python function."""

import os
import re
from dataclasses import dataclass

import torch

from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import InputError, check_count, check_number, option
from rlkern.rewards.raters import Rater, Role
from rlkern.rewards.rating_server import ServerModel
from rlkern.rewards.service import Endpoint, check_url

KEY_VARIABLE = "RLKERN_JUDGE_API_KEY"
_REQUEST = (
    "Question: {0}\nCriterion: {1}\nAnswer: {2}\n\nRate how well the answer meets the criterion, "
    "from 1 (not at all) to 5 (fully). Reply with the number only."
)
_ROLE = Role("judge", _REQUEST, low=0, high=1, may_abstain=True)


@dataclass(frozen=True)
class RubricJudgeConfig:
    judge: str = option(DEFAULT_MODEL, "a causal LM, module:function, or a model at --judge-url")
    judge_url: str | None = option(
        None,
        f"an OpenAI-compatible server, ending in /v1; its key is read from {KEY_VARIABLE}",
        free=True,
    )
    judge_timeout: float = option(60.0, "seconds to wait for a whole reply", free=True)
    judge_retries: int = option(3, "further attempts after a judge call fails", free=True)
    judge_workers: int = option(8, "requests that the judge's server gets at once", free=True)

    def check(self) -> None:
        check_number("judge_timeout", self.judge_timeout, above=0)
        check_count("judge_retries", self.judge_retries, at_least=0)
        check_count("judge_workers", self.judge_workers)
        if self.judge_url is not None:
            check_url("judge_url", self.judge_url)


def _server(config: RubricJudgeConfig, url: str) -> ServerModel:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", key):  # httpx would quote the header in its own error
        raise InputError(f"{KEY_VARIABLE} holds a character that cannot be in a key")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    limits = config.judge_timeout, config.judge_retries
    endpoint = Endpoint("judge", url, "/chat/completions", *limits, headers)
    server = ServerModel(config.judge, _REQUEST, endpoint, config.judge_workers)
    server.probe("What is the capital of France?", "It names Paris.", "Paris.")
    return server


def build_judge(config: RubricJudgeConfig, device: torch.device) -> Rater:
    """A judge takes lists of questions, criteria and answers, and gives scores from 0 to 1.

    A row that it did not rate gets None. A server is tried here, before any training.
    """
    source = _server(config, config.judge_url) if config.judge_url else config.judge
    return Rater(_ROLE, source, device, config.judge_retries)
