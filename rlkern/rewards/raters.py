"""One rater for texts, whether a user's function, a local model or a server gives the ratings."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rlkern.options import InputError, RunError, imported
from rlkern.rewards.checks import checked_numbers
from rlkern.rewards.rating_models import load_rating_model
from rlkern.rewards.rating_server import ServerModel
from rlkern.rewards.service import retried

Rate = Callable[..., Any]  # lists of texts in, a number for each row out
MAX_UNRATED = 32  # in a row; one answer that a judge refuses has a row for each of its criteria


@dataclass(frozen=True)
class Role:
    """What a rater is asked, and the range of its scores."""

    name: str
    request: str  # for a language model; it has a numbered field for each column
    low: float
    high: float
    may_abstain: bool = False  # a row may get None


class Rater:
    """Scores rows of texts. The last column is the text to rate, and the others are its context.

    `source` is a function, `package.module:function`, a server's model, or a local model's name or
    folder. A function scores in the role's range, to which models' ratings of 1 to 5 are scaled.
    """

    def __init__(
        self,
        role: Role,
        source: str | Rate,
        device: torch.device | str = "cpu",
        retries: int | None = None,
    ) -> None:
        if isinstance(source, str) and re.fullmatch(r"[\w.]+:[\w.]+", source):
            source = imported(role.name, source)
        self._is_model = isinstance(source, (str, ServerModel))
        if isinstance(source, str):
            source = load_rating_model(source, role.request, torch.device(device))
        self.role, self._rate, self._retries, self._unrated = role, source, retries, 0

    def _scores(self, *columns: Sequence[str]) -> list[float | None]:
        role, scores = self.role, self._rate(*columns)
        if self._is_model:
            step = (role.high - role.low) / 4
            scores = [
                None if rating is None else role.low + (rating - 1) * step for rating in scores
            ]
        count, name = len(columns[0]), f"the {role.name}"
        return checked_numbers(
            scores, count, name, low=role.low, high=role.high, allow_none=role.may_abstain
        )

    def __call__(self, *columns: Sequence[str]) -> list[float | None]:
        name = f"the {self.role.name}"
        if len(set(lengths := list(map(len, columns)))) > 1:
            raise InputError(f"{name} needs lists of one length, not of {lengths}")
        if not lengths[0]:
            return []
        if self._retries is None or self._is_model:
            scores = self._scores(*columns)
        else:
            scores = retried(lambda: self._scores(*columns), name, self._retries)
        for score in scores:
            self._unrated = self._unrated + 1 if score is None else 0
            if self._unrated >= MAX_UNRATED:
                raise RunError(f"{name} gave no rating {MAX_UNRATED} times in a row")
        return scores
