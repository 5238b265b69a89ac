"""Checks maths answers.

`stated` finds a completion's answer, and `forms` gives it and the gold one normal form. Plain
numbers and equal texts are settled there, and `pool` puts the rest to math-verify.
"""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from rlkern.options import InputError, check_number
from rlkern.rewards.answers.forms import Question, compare, normal_form
from rlkern.rewards.answers.golds import MAX_CHARACTERS, NoGoldError, UnusableGoldError, gold_forms
from rlkern.rewards.answers.pool import POOL
from rlkern.rewards.answers.stated import REACH, stated_answer

__all__ = ["gold_problems", "math_correct", "math_verdicts"]
_LOG = logging.getLogger("rlkern")


def gold_problems(golds: Sequence[Any]) -> list[str | None]:
    """Why each gold answer cannot be used, such as "the answer is empty", or None if it can."""

    def problem(gold: Any) -> str | None:
        try:
            gold_forms(gold)
        except (NoGoldError, UnusableGoldError) as error:
            return f"the answer {error}"
        return None

    return list(map(problem, golds))


def _checks(completion: str, gold: Any) -> list[bool | Question]:
    checks: list[bool | Question] = []
    for form in gold_forms(gold):
        if (answer := stated_answer(completion, form)) and len(answer) <= REACH:
            checks += compare(form, normal_form(answer))
    return [True] if True in checks else checks


def math_verdicts(
    completions: Sequence[str], answers: Sequence[Any], *, timeout: float = 5.0
) -> list[bool | None]:
    """As `math_correct`, but None where the check failed. Failures are also logged.

    A check fails if its gold is unusable, or if math-verify's process twice dies or takes more
    than `timeout` seconds.
    """
    check_number("timeout", timeout, above=0, at_most=threading.TIMEOUT_MAX)
    if isinstance(completions, str) or isinstance(answers, str):
        raise TypeError("completions and answers must be lists, not single strings")
    if len(completions) != len(answers):
        raise InputError(f"there are {len(completions)} completions but {len(answers)} answers")
    rows: list[Sequence[bool | Question | None]] = []
    cause = f"math-verify twice died or took over {timeout:g} s"
    for i, (completion, gold) in enumerate(zip(completions, answers, strict=True)):
        if not isinstance(completion, str):
            raise TypeError(f"completions[{i}] must be a string, not {type(completion).__name__}")
        if len(completion) > MAX_CHARACTERS:
            raise InputError(f"completions[{i}] is over {MAX_CHARACTERS} characters")
        try:
            rows.append(_checks(completion, gold))
        except NoGoldError as error:
            raise InputError(f"answers[{i}] {error}") from None
        except UnusableGoldError as error:
            rows.append([None])
            cause = f"answers[{i}] {error}"
    questions = dict.fromkeys(check for row in rows for check in row if isinstance(check, tuple))
    replies = POOL.ask(questions, timeout)
    results = ({replies[c] if isinstance(c, tuple) else c for c in row} for row in rows)
    verdicts = [True if True in found else None if None in found else False for found in results]
    if failed := verdicts.count(None):
        _LOG.warning("%d of %d answers could not be checked (%s)", failed, len(verdicts), cause)
    return verdicts


def math_correct(
    completions: Sequence[str], answers: Sequence[Any], *, timeout: float = 5.0
) -> list[bool]:
    """Whether the answer that each completion states equals its gold answer.

    A gold answer is a number, LaTeX, a word, a solution with a \\boxed answer, a GSM8K answer that
    ends in `#### n`, or a list of these, any of which is right. A check that fails is logged and
    counts as wrong; `math_verdicts` tells it apart.
    """
    return [bool(verdict) for verdict in math_verdicts(completions, answers, timeout=timeout)]
