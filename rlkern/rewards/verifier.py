"""Rates an explanation from 1 to 5, with a causal LM, a reward model or a Python function."""

from collections.abc import Sequence
from typing import cast

import torch

from rlkern.rewards.raters import Rate, Rater, Role

_REQUEST = (
    "{0}\nExplanation: {1}\n\n"
    "Rate how well the explanation justifies the answer, from 1 (poor) to 5 (excellent)."
)


class Verifier:
    """`source` is a model's name or folder, a function, or `package.module:function`.

    A function takes lists of questions and explanations, and returns ratings from 1 to 5.
    """

    def __init__(self, source: str | Rate, *, device: torch.device | str = "cpu") -> None:
        self._rater = Rater(Role("verifier", _REQUEST, low=1, high=5), source, device)

    def __call__(self, questions: Sequence[str], explanations: Sequence[str]) -> list[float]:
        return cast(list[float], self._rater(questions, explanations))  # it may not abstain
