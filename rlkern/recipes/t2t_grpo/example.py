"""Generated one-step word problems, small enough for a 135M model to learn on a CPU."""

import random
from itertools import product

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana")
_THINGS = ("apples", "books", "coins", "pencils", "shells", "stamps")
_STORIES = (
    ("{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?", 1),
    ("{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?", 1),
    ("{name} has {a} {things} and gives away {b}. How many {things} are left?", -1),
    ("{name} has {a} {things} and loses {b}. How many {things} are left?", -1),
)


def word_problems() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Training and held-out rows. No pair of numbers is in both."""
    rng = random.Random(0)
    numbers = [(a, b) for a, b in product(range(3, 21), range(2, 10)) if a > b]
    rng.shuffle(numbers)

    def problems(pairs: list[tuple[int, int]]) -> list[dict[str, str]]:
        return [
            {
                "question": story.format(name=name, things=rng.choice(_THINGS), a=a, b=b),
                "answer": str(a + sign * b),
            }
            for (a, b), (story, sign) in product(pairs, _STORIES)
            for name in rng.sample(_NAMES, 2)
        ]

    return problems(numbers[24:]), problems(numbers[:24])
