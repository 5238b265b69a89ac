"""Search-R1's reward for a response of think, search, information and answer blocks."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from rlkern.options import InputError, check_number

_TAG = re.compile(r"(</?(?:think|search|information|answer)>)")
_VALID = re.compile(r"t(?:sit)*a")  # by the blocks' initials
_RETRY = "between <answer> and </answer>"  # from the environment's message after a bad action
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _normalized(text: str) -> str:
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())


def exact_match(answer: str, gold: str) -> bool:
    """A gold answer that normalises to nothing, such as "A", is compared as written."""
    normal = _normalized(gold)
    return _normalized(answer) == normal if normal else answer.strip() == gold.strip()


class Response(NamedTuple):
    """What a rollout did, read from the model's own text."""

    answer: str | None  # the last one
    valid: bool
    passages: Sequence[str]


def read_turns(turns: Sequence[str], replies: Sequence[str | None]) -> Response:
    """The model's turns, and the passages that followed each but the last; None for a retry."""
    blocks, answers, tidy = "", [], True
    for turn, reply in zip_longest(turns, replies, fillvalue=""):
        pieces = _TAG.split(turn)
        texts, tags = pieces[::2], pieces[1::2]
        closed = [i for i in range(1, len(tags)) if tags[i] == "</" + tags[i - 1][1:]]
        answers += [texts[i] for i in closed if tags[i] == "</answer>"]
        tidy &= 2 * len(closed) == len(tags) and not any(text.strip() for text in texts[::2])
        tidy &= reply is not None and "<information>" not in tags
        blocks += "".join(tag[1] for tag in tags[::2]) + "i"
    valid = tidy and bool(_VALID.fullmatch(blocks[:-1]))
    return Response(answers[-1] if answers else None, valid, [reply for reply in replies if reply])


def is_correct(response: Response, golds: Sequence[str]) -> bool:
    answer = response.answer
    return answer is not None and any(exact_match(answer, gold) for gold in golds)


def retrieved(response: Response, golds: Sequence[str]) -> bool:
    """Whether a gold answer is in a passage, as whole words."""
    needles = [f" {normal} " for gold in golds if (normal := _normalized(gold))]
    texts = (f" {_normalized(text)} " for text in response.passages)
    return any(needle in text for text in texts for needle in needles)


@dataclass(frozen=True)
class SearchWeights:
    format_weight: float = 0.2
    retrieval_weight: float = 0.0
    outcome: bool = True  # if false, every answer is scored as a wrong one

    def __post_init__(self) -> None:
        check_number("format_weight", self.format_weight, at_least=0, at_most=1)
        check_number("retrieval_weight", self.retrieval_weight, at_least=0, at_most=1)

    def reward(self, response: Response, golds: Sequence[str]) -> float:
        if response.answer is None:
            return 0.0
        if self.outcome and is_correct(response, golds):
            return 1.0 if response.valid else 1.0 - self.format_weight
        if not response.valid:
            return 0.1 if self.format_weight else 0.0
        return self.format_weight + self.retrieval_weight * retrieved(response, golds)


def _split(response: str) -> tuple[list[str], list[str | None]]:
    """Turns and passages. A block ends at its last closing tag, so tags in it stay text."""
    first, *rest = response.split("<information>")
    turns, replies = [first], []
    for part in rest:
        passage, closed, after = part.rpartition("</information>")
        replies.append(passage if closed else part)
        turns.append(after if closed else "")
    return [turn.replace(_RETRY, "between its tags") for turn in turns], [*replies]


def search_reward(
    response: str,
    golden_answers: str | Sequence[str],
    *,
    format_weight: float = 0.2,
    retrieval_weight: float = 0.0,
) -> float:
    """Scores what follows the prompt. docs/methods.md has the table.

    An answer tag inside a passage or the retry message is not an answer.
    """
    weights = SearchWeights(format_weight, retrieval_weight)
    golds = [golden_answers] if isinstance(golden_answers, str) else list(golden_answers)
    if not isinstance(response, str):
        raise TypeError(f"response must be a string, not {type(response).__name__}")
    if not golds or not all(isinstance(gold, str) and gold.strip() for gold in golds):
        raise InputError(f"golden_answers must hold one or more texts, not {golden_answers!r}")
    return weights.reward(read_turns(*_split(response)), golds)
