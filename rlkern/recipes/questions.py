"""Questions with a known answer, which Hybrid-DPO asks a model to explain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlkern.train.data import Row
from rlkern.train.examples import Example


class Explanation(NamedTuple):
    text: str
    rating: float | None


@dataclass(frozen=True)
class Question(Example):
    statement: str  # the question, its choices and its answer
    answer: str
    domain: str
    explanations: tuple[Explanation, ...]  # from the data, best first


def _rating(row: Row, name: str, value: object) -> float | None:
    if value in (None, ""):
        return None
    try:
        if math.isfinite(rating := float(row.checked(name, value))):
            return rating
    except ValueError:
        pass
    raise row.error(f"{name!r} must be a number, not {str(value)[:40]!r}")


def _explanations(row: Row) -> list[Explanation]:
    if row.has("explanation"):
        return [Explanation(row.text("explanation"), _rating(row, "rating", row.get("rating")))]
    found = []
    for item in row.items("rated_explanations"):
        if not isinstance(item, dict):
            raise row.error("'rated_explanations' must be a list of {text, rating} objects")
        text = row.checked("rated_explanations.text", item.get("text"))
        found.append(
            Explanation(text, _rating(row, "rated_explanations.rating", item.get("rating")))
        )
    return sorted(found, key=lambda explanation: -(explanation.rating or 0))


def read_question(row: Row, instruction: str = "") -> Question:
    answer = row.text("answer").rpartition("####")[2].strip()  # GSM8K puts its working first
    choices = [row.checked("choices", choice) for choice in row.items("choices")]
    if not answer or (choices and answer not in choices):
        raise row.error(f"'answer' must be the text of the right answer or choice, not {answer!r}")
    lines = [f"Question: {row.text('question', 'problem', 'prompt')}"]
    lines += [f"Choices: {' | '.join(choices)}"] if choices else []
    statement = "\n".join([*lines, f"Correct answer: {answer}"])
    domain = row.text("domain") if row.has("domain") else ""
    prompt = f"{statement}\n{instruction}".strip()
    return Question(prompt, statement, answer, domain, tuple(_explanations(row)))


def columns(questions: Sequence[Question]) -> tuple[list[str], list[str]]:
    """The statements and the answers, as the judges take them."""
    return [own.statement for own in questions], [own.answer for own in questions]
