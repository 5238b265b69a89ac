"""Questions with a known answer, which Hybrid-DPO asks a model to explain."""

from collections.abc import Sequence
from typing import NamedTuple

from rlkern.train.data import Row, choices


class Explanation(NamedTuple):
    text: str
    rating: float | None


class Question(NamedTuple):
    prompt: str
    statement: str  # the question, its choices and its answer
    answer: str
    domain: str
    explanations: tuple[Explanation, ...]  # from the data, best first


def _rating(row: Row, name: str, value: object) -> float | None:
    return None if value in (None, "") else row.checked_number(name, value)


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
    options, right = choices(row)
    answer = right or row.text("answer").rpartition("####")[2].strip()  # GSM8K's working is first
    if not answer:
        raise row.unusable("'answer' has nothing after ####")
    lines = [f"Question: {row.text('question', 'problem', 'prompt')}"]
    lines += [f"Choices: {' | '.join(options)}"] if options else []
    statement = "\n".join([*lines, f"Correct answer: {answer}"])
    domain = row.text("domain") if row.has("domain") else ""
    prompt = f"{statement}\n{instruction}".strip()
    return Question(prompt, statement, answer, domain, tuple(_explanations(row)))


def columns(questions: Sequence[Question]) -> tuple[list[str], list[str]]:
    """The statements and the answers, as the judges take them."""
    return [q.statement for q in questions], [q.answer for q in questions]
