"""A row of data as an algorithm reads it, and the order in which a stage meets its examples."""

import hashlib
import json
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from rlkern.messages import Prompt
from rlkern.models.prefixes import Tokens
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.data import Reply

T = TypeVar("T")


@dataclass
class Example:
    """One row, read and checked. `tokens` and `trajectories` come once the model has loaded."""

    prompt: Prompt
    columns: dict[str, Any]  # what its `Env` and the reward functions get
    gold: str | None = None  # the answer, for the maths check
    replies: tuple[Reply, ...] = ()  # given text to train on: one for SFT, two for DPO
    asked: Prompt | None = None  # the question alone, if `prompt` wraps it in instructions
    tokens: Tokens = ()  # of the prompt
    trajectories: tuple[Trajectory, ...] = ()  # of the replies

    @property
    def question(self) -> Prompt:
        """What makes two rows the same, when one of them is held out."""
        return self.asked or self.prompt

    def record(self) -> dict[str, Any]:
        """For the held-out results, where nothing is sampled."""
        texts = ["\n".join(turn["content"] for turn in reply) for reply in self.replies]
        return {
            "prompt": self.prompt.written,
            **dict(zip(("completion", "rejected"), texts, strict=False)),
        }

    def facts(self) -> str:
        """What a resumed run must find unchanged. Not tokens: some chat formats hold the date."""
        facts = vars(self.prompt) | {"place": ""}, self.columns, self.gold, self.replies
        # The repr of another object may hold its address.
        return json.dumps(facts, default=lambda value: type(value).__name__, skipkeys=True)


def digest(texts: Iterable[str]) -> str:
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(text.encode())
    return hashed.hexdigest()


@lru_cache(maxsize=2)
def _order(count: int, seed: int | str, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)


def batch_of(
    items: Sequence[T], size: int, seed: int | str, number: int, *, shuffled: bool = False
) -> list[T]:
    """One of an endless series of batches, with a new order in each epoch.

    Items that are `shuffled` already keep their order in the first, so more can be added later.
    """
    places = (divmod(i, len(items)) for i in range(number * size, (number + 1) * size))
    return [
        items[i if shuffled and not epoch else _order(len(items), seed, epoch)[i]]
        for epoch, i in places
    ]
