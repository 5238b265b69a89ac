"""A generated corpus about invented towns, with questions that only a well-aimed search answers.

A question names two towns and asks about one. The demonstrations look up either town, or just
guess, so the cold start teaches the format, and GRPO has to find out whether and what to search.
"""

import random
from itertools import product
from typing import NamedTuple

from rlkern.retrieval import Passage

_TOWNS = [a + b for a, b in product(
    ("Ash", "Brim", "Cald", "Dun", "Elm", "Fen", "Gar", "Holl", "Ives", "Kel"),
    ("bury", "combe", "ford", "gate", "mere", "stow", "thorpe", "wick"),
)]  # fmt: skip
_CRAFTS = ["cheese", "glass", "honey", "lace", "pottery", "salt", "wool"]
_MONTHS = ["April", "May", "June", "July", "August", "October"]
_FACTS = (
    ("{town} was founded in {value}.", "When was {town} founded?", [*map(str, range(1200, 1900))]),
    ("{town} is known for its {value}.", "What is {town} known for?", _CRAFTS),
    ("The fair in {town} is held in {value}.", "When is the fair in {town} held?", _MONTHS),
)  # fmt: skip
_ASIDES = ("I live in {other}. {question}", "{question} I live in {other}.")
_HELD_OUT_TOWNS = 16
_GUESSED = 0.2  # of the demonstrations

Questions = list[dict[str, str]]


class Demonstration(NamedTuple):
    query: str | None  # None for an answer without a search
    answer: str


class Towns(NamedTuple):
    corpus: list[Passage]
    train: Questions
    held_out: Questions  # about other towns
    demonstrations: dict[str, Demonstration]  # by question


def town_facts(*, asides: bool = True) -> Towns:
    """Without `asides` a question names one town, as it does in a run folder of format 2."""
    rng, corpus, values = random.Random(0), [], {}
    for town in (towns := rng.sample(_TOWNS, len(_TOWNS))):
        values[town] = [rng.choice(choices) for _, _, choices in _FACTS]
        facts = zip(_FACTS, values[town], strict=True)
        sentences = [fact.format(town=town, value=value) for (fact, _, _), value in facts]
        corpus.append(Passage(town, town, " ".join(rng.sample(sentences, len(sentences)))))

    demonstrations = {}

    def questions(towns: list[str]) -> Questions:
        rows, forms = [], _ASIDES if asides else ["{question}"]
        for town, (fact, (_, asked, choices)), form in product(towns, enumerate(_FACTS), forms):
            other = rng.choice([name for name in towns if name != town])
            question = form.format(other=other, question=asked.format(town=town))
            rows.append({"question": question, "answer": values[town][fact]})
            searched = rng.choice((town, other))
            shown = Demonstration(searched, values[searched][fact])
            if asides:
                guess = Demonstration(None, rng.choice(choices))
                demonstrations[question] = guess if rng.random() < _GUESSED else shown
        return rows

    train, held_out = questions(towns[_HELD_OUT_TOWNS:]), questions(towns[:_HELD_OUT_TOWNS])
    return Towns(corpus, train, held_out, demonstrations)
