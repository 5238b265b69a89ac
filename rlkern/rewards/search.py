"""Search-R1's reward for a response of think, search, information and answer blocks."""

import re
import string
from collections.abc import Sequence

from rlkern.options import InputError, check_number

_TAG = re.compile(r"(</?(?:think|search|information|answer)>)")
_VALID = re.compile(r"t(?:sit)*a")  # by the blocks' initials
_RETRY = "between <answer> and </answer>"  # from the environment's message after a bad action
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _normalized(text: str) -> str:
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())


def exact_match(answer: str, gold: str) -> bool:
    """A gold answer that normalises to nothing, such as "A", is compared as written."""
    own = _normalized(gold)
    return _normalized(answer) == own if own else answer.strip() == gold.strip()


def _without_passages(response: str) -> tuple[str, list[str]]:
    """Empties each information block. It ends at its last closing tag, so tags in it stay text."""
    written, *rest = response.split("<information>")
    parts, passages = [written], []
    for part in rest:
        passage, closed, after = part.rpartition("</information>")
        passages.append(passage if closed else part)
        parts.append(f"<information></information>{after}" if closed else "")
    return "".join(parts), passages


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
    check_number("format_weight", format_weight, at_least=0, at_most=1)
    check_number("retrieval_weight", retrieval_weight, at_least=0, at_most=1)
    golds = [golden_answers] if isinstance(golden_answers, str) else list(golden_answers)
    if not isinstance(response, str):
        raise TypeError(f"response must be a string, not {type(response).__name__}")
    if not golds or not all(isinstance(gold, str) and gold.strip() for gold in golds):
        raise InputError(f"golden_answers must hold one or more texts, not {golden_answers!r}")
    written, passages = _without_passages(response)
    pieces = _TAG.split(written.replace(_RETRY, "between its tags"))
    texts, tags = pieces[::2], pieces[1::2]
    closed = [i for i in range(1, len(tags)) if tags[i] == "</" + tags[i - 1][1:]]
    answers = [texts[i] for i in closed if tags[i] == "</answer>"]
    if not answers:
        return 0.0
    valid = (
        2 * len(closed) == len(tags)
        and not any(text.strip() for text in texts[::2])
        and _VALID.fullmatch("".join(tag[1] for tag in tags[::2]))
    )
    if any(exact_match(answers[-1], gold) for gold in golds):
        return 1.0 if valid else 1.0 - format_weight
    if not valid:
        return 0.1 if format_weight else 0.0
    needles = [f" {own} " for gold in golds if (own := _normalized(gold))]
    found = any(needle in f" {_normalized(text)} " for text in passages for needle in needles)
    return format_weight + retrieval_weight * found
