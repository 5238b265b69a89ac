"""A generated corpus about invented towns, with questions that only a search can answer."""

import random
from itertools import product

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

Questions = list[dict[str, str]]


def town_facts() -> tuple[list[Passage], Questions, Questions]:
    """The corpus, and training and held-out rows about different towns."""
    rng, corpus, questions = random.Random(0), [], []
    for town in rng.sample(_TOWNS, len(_TOWNS)):
        facts = [(fact, question, rng.choice(values)) for fact, question, values in _FACTS]
        sentences = [fact.format(town=town, value=value) for fact, _, value in facts]
        corpus.append(Passage(town, town, " ".join(rng.sample(sentences, len(sentences)))))
        questions += [{"question": q.format(town=town), "answer": a} for _, q, a in facts]
    held = 16 * len(_FACTS)
    return corpus, questions[held:], questions[:held]
