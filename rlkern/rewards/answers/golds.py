"""Reads a gold answer in the shapes that data sets store it."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from numbers import Number
from typing import Any

from rlkern.rewards.answers.forms import Form, compare, normal_form
from rlkern.rewards.answers.stated import REACH, stated_answer, stated_gold

MAX_CHARACTERS = 1_000_000
_MAX_WORDS = 30  # more than these make a worked solution, not an answer
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")


class NoGoldError(ValueError):
    """There is no gold at all. The message goes on from "the answer"."""


class UnusableGoldError(ValueError):
    """There is a text, but no completion could match it. The message goes on from "the answer"."""


def _listed(text: str) -> list[Any]:
    """The items of a list that was stored as text. `[1, 2]` is an interval, and stays one."""
    if re.match(r"""\[\s*(?:["']|[-\d.]*\s*\]$)""", text) and len(text) <= MAX_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = ast.literal_eval(text) if re.match(r"\[\s*'", text) else json.loads(text)
            if isinstance(items, list):
                return items
    return [text]


@lru_cache(maxsize=4096)
def _form(text: str) -> Form:
    if not text:
        raise NoGoldError("is empty")
    if len(text) > MAX_CHARACTERS:
        raise NoGoldError(f"is over {MAX_CHARACTERS} characters")
    if text.endswith("####"):
        raise NoGoldError("has nothing after its ####")
    if re.match(r"\([A-J]\) ", text) and "\\boxed" not in text:  # an option, of any length
        return normal_form(" ".join(text[:REACH].split()), may_hedge=False)
    answer = stated_gold(text)
    if _PLAIN_NUMBER.fullmatch(answer):
        return Form(answer, (answer,))
    if len(answer) > REACH or len(re.findall(r"(?<!\S)[^\W\d_]{2,}(?!\S)", answer)) > _MAX_WORDS:
        raise UnusableGoldError(r"is a long text with no \boxed{} or #### to mark its result")
    form = normal_form(answer)
    boxed = stated_answer(rf"\boxed{{{answer}}}", form) if form.values else None
    if not boxed or True not in compare(form, normal_form(boxed)):
        raise UnusableGoldError("does not match its own boxed form")
    return form


def gold_forms(gold: Any) -> list[Form]:
    """The normal form of each answer that counts as right."""
    gold = gold.tolist() if hasattr(gold, "tolist") else gold
    items = _listed(gold.strip()) if isinstance(gold, str) else gold
    items = items if isinstance(items, (list, tuple)) else [items]
    if not items:
        raise NoGoldError("is an empty list")
    for item in items:
        if not isinstance(item, (str, Number)) or item != item:
            raise NoGoldError(f"must be a number, text or a list of them, not {item!r:.80}")
    return [_form(str(item).strip()) for item in items]
