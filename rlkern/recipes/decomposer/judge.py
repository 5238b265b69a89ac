"""Scores an answer against a rubric, with a causal LM, a chat server or a Python function."""

import os
import re

import torch

from rlkern.options import InputError
from rlkern.recipes.decomposer.judge_config import KEY_VARIABLE, RubricJudgeConfig
from rlkern.rewards.raters import Rater, Role
from rlkern.rewards.rating_server import ServerModel
from rlkern.rewards.service import Endpoint

_REQUEST = (
    "Question: {0}\nCriterion: {1}\nAnswer: {2}\n\nRate how well the answer meets the criterion, "
    "from 1 (not at all) to 5 (fully). Reply with the number only."
)
_ROLE = Role("judge", _REQUEST, low=0, high=1, may_abstain=True)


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
