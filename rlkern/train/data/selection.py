"""Chooses the rows to train on: skips the unusable ones, and holds some out for evaluation."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rlkern.messages import Message, Prompt
from rlkern.options import InputError
from rlkern.train.data.row import Row, Unusable

T = TypeVar("T")

_TENTH = 2**64 // 10  # of the hashes
_LISTED = 3  # skipped rows in an error message


def usable(
    rows: Sequence[Row],
    read: Callable[[Row], T],
    check: Callable[[list[T]], Iterable[str | None]] | None = None,
) -> tuple[list[T], list[str]]:
    """What `read` makes of each row, and the place and fault of each row that was skipped.

    `check` gets all the items at once, and gives for each a reason to skip it, or None.
    """
    items: dict[int, T] = {}
    faults: dict[int, str] = {}
    for index, row in enumerate(rows):
        try:
            items[index] = read(row)
        except Unusable as error:
            faults[index] = str(error)
    if check and len(faults) * 10 <= len(rows):
        for index, reason in zip(list(items), check(list(items.values())), strict=True):
            if reason:
                faults[index] = f"{rows[index].place}: {reason}"
                del items[index]
    skipped = [faults[index] for index in sorted(faults)]
    if len(skipped) * 10 > len(rows):
        raise InputError(
            f"{len(skipped)} of {len(rows)} rows cannot be used, which is over a tenth: "
            + "; ".join(skipped[:_LISTED])
        )
    return list(items.values()), skipped


def _folded(turn: Message) -> str:
    return "".join(unicodedata.normalize("NFKC", turn["content"]).casefold().split())


def question_key(prompt: Prompt) -> str:
    """What the user asks, whatever its case, spacing and system prompt, as chat or as text."""
    asked = [turn for turn in prompt.messages if turn["role"] == "user"]
    return "\n".join(map(_folded, asked or prompt.messages))


def _hash(question: str) -> int:
    return int.from_bytes(hashlib.sha256(question.encode()).digest()[:8])


def hold_out(
    train: Sequence[T],
    held: Sequence[T] | None,
    size: int,
    key: Callable[[Any], Prompt] = lambda item: item,
    later: Callable[[Any], Iterable[Message]] = lambda item: (),
) -> tuple[list[T], list[T]]:
    """The items to train on, and at most `size` to evaluate.

    `key` gives an item's prompt, and `later` the turns after it, where the user may ask more.
    No question of `held` is trained on, whether or not it is evaluated. Without `held`, the
    questions whose hash is in the lowest tenth are held out, so other rows do not sway the choice.
    """
    questions = [question_key(key(item)) for item in train]
    if held is None:
        items = dict(zip(reversed(questions), reversed(train), strict=True))
        ranked = sorted((_hash(question), question) for question in items)
        count = min(sum(value < _TENTH for value, _ in ranked), len(ranked) // 2)
        chosen = [question for _, question in ranked[: min(size, max(1, count))]]
        barred, evaluated = set(chosen), [items[question] for question in chosen]
    else:
        chosen = [question_key(key(item)) for item in held]
        lowest = sorted(range(len(held)), key=lambda index: _hash(chosen[index]))[:size]
        barred, evaluated = set(chosen), [held[index] for index in sorted(lowest)]
    kept = [
        item
        for item, question in zip(train, questions, strict=True)
        # A held-out question may also be one turn of a longer conversation.
        if barred.isdisjoint([question, *question.split("\n")])
        and barred.isdisjoint(_folded(turn) for turn in later(item) if turn["role"] == "user")
    ]
    if not kept:
        raise InputError(
            f"no row is left to train on: all {len(train)} ask a question that is held out"
        )
    return kept, evaluated
