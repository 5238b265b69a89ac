"""The built-in example: template-built questions and passages about made-up machines."""

from itertools import product
from random import Random
from typing import Any

from rlkern.retrieval import Passage

_MATERIALS = ("amber", "basalt", "cedar", "copper", "glass", "ivory", "nickel", "slate")
_MACHINES = (
    "compass",
    "filter",
    "kiln",
    "loom",
    "press",
    "pump",
    "sieve",
    "turbine",
    "winch",
    "mill",
)
_QUESTIONS = (
    "How does the {} work, and where does it fall short?",
    "What is known about the {}?",
    "When is the {} a good choice?",
)
# A rubric, a passage, and the ways in which the passage can end.
_ASPECTS = (
    (
        "The answer should give the history of the {}.",
        "The history of the {} starts {}.",
        ("in a harbour town", "on a mountain farm", "in a desert mine"),
    ),
    (
        "The answer should explain the methods that drive the {}.",
        "The {} uses methods based on {}.",
        ("falling water", "a wound spring", "hot air"),
    ),
    (
        "The answer should name the challenges and limitations of the {}.",
        "The challenges of the {} are {}.",
        ("rust and noise", "weight and cost", "frost and dust"),
    ),
    (
        "The answer should list applications of the {}.",
        "Applications of the {} include {}.",
        ("ships and bridges", "bakeries and dairies", "orchards and wells"),
    ),
)


def machines() -> tuple[list[dict[str, Any]], list[dict[str, Any]], list[Passage]]:
    """A question for each machine, those of them to hold out, and four passages for each."""
    rng, rows, passages = Random(0), [], list[Passage]()
    for name in map(" ".join, product(_MATERIALS, _MACHINES)):
        rubrics = [rubric.format(name) for rubric, _, _ in _ASPECTS]
        question = rng.choice(_QUESTIONS).format(name)
        rows.append({"question": question, "rubrics": rubrics})
        for _, text, endings in _ASPECTS:
            passages.append(
                Passage(str(len(passages)), name, text.format(name, rng.choice(endings)))
            )
    return rows, rng.sample(rows, 20), passages
