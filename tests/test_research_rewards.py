"""The expected values are worked out on paper, from vectors whose cosines are round numbers."""

import pytest
import torch

from rlkern.recipes.decomposer.answerer_reward import (
    Execution,
    answerer_rewards,
    citations,
    without_citations,
)
from rlkern.recipes.decomposer.planner_reward import planner_rewards
from rlkern.recipes.decomposer.similarity import Rubric
from rlkern.rewards.plans import parse_plan
from tests.test_plans import aggregate, answer, edge, search, text

VECTORS = {
    "east": (1, 0),
    "north": (0, 1),
    "west": (-1, 0),
    "south": (0, -1),
    "steep": (0.6, 0.8),
    "flat": (0.8, 0.6),
}


class Compass:
    """A text points where its first word says."""

    def __init__(self):
        self.calls = []

    def __call__(self, texts):
        self.calls.append(texts)
        return torch.tensor([VECTORS[own.split()[0].strip(".")] for own in texts], dtype=float)


RUBRICS = [Rubric("east", 3), Rubric("north", 1)]


def test_planner_terms():
    full = text(
        search("S", "steep", need="west"),
        search("T", "flat", need="west"),
        search("U", "south", need="west"),
        aggregate("A", "S", "T", need="steep", points=["east", "x"]),
        aggregate("B", "S", need="flat", points=["south", "x"]),
        answer("A", "B", need="north"),  # would cover the second rubric, if an answer counted
        edge("U", "A"),
        edge("T", "A"),  # repeats an input, so T still has one child
    )
    least = text(search("S", "west", need="steep"), answer("S"))
    embed = Compass()
    plans = [parse_plan(full), None, parse_plan(least)]
    first, invalid, last = planner_rewards(plans, [RUBRICS] * 3, embed)
    assert first._asdict() == pytest.approx(
        {
            "valid": 1,
            "coverage": 0.95,  # (3 * 1 + 0.8) / 4
            "query_coverage": 0.8,
            "query_diversity": 0.68,  # 1 - (0.96 + 0 + 0) / 3
            "search": 0.74,
            "synthesis": 0.02,  # (1 - 0.96) / 2
            "cross": 5 / 12,  # (1/3 + 1/2) / 2
            "search_breadth": 2 / 3,
            "expressiveness": 0.308,
            "reward": 0.6944,
        }
    )
    assert not any(invalid) and not any(planner_rewards([None], [RUBRICS], embed)[0])
    assert last == pytest.approx((0.26, 1, 0.65, 0, 0, 0, 0, 0, 0, 0))
    [texts] = embed.calls
    assert len(texts) == len(set(texts))


PLAN = parse_plan(
    text(
        search("S"),
        aggregate("A", "S", points=["flat land", "east of the sea"]),
        aggregate("B", "A", points=["north", "south pole"]),
        answer("B"),
    )
)
OUTPUTS = {"A": "steep LAND [S-R1]. north sea.", "B": "north is the cold pole [S-R1, S-R2]"}


def test_answerer_terms():
    asked = []

    def judge(*columns):
        asked.append(columns)
        return [0.25, 1.0]

    outputs = [OUTPUTS, OUTPUTS | {"Z": "The cold north [S-R1]"}, {"Z": "[S-R1]"}]
    executions = [Execution("Q", RUBRICS, PLAN, own) for own in outputs]
    embed = Compass()
    unanswered, full, empty = answerer_rewards(executions, embed, judge)
    # A: flat takes steep (0.96) and leaves east with north (0), though 0.6 + 0.6 would be more.
    # x_A = (0.48 + 0.5) / 2 and x_B = (0.5 + 0.75) / 2, so Exec = 2 / (1/1.49 + 1/1.625) - 1.
    assert full._asdict() == pytest.approx(
        {
            "answered": 1,
            "embedding_match": 0.49,
            "lexical_match": 0.625,
            "execution": 0.5545746,
            "judge": 0.4375,
            "use": 2 / 3,
            "reward": 0.5533290,
        }
    )
    assert unanswered.reward == pytest.approx(0.2772873) and not any(empty)
    assert asked == [(["Q", "Q"], ["east", "north"], ["The cold north"] * 2)]
    assert len(embed.calls) == 1


def test_a_plan_without_aggregates_earns_only_the_judge():
    plan = parse_plan(text(search("S"), answer("S")))
    execution = Execution("Q", RUBRICS, plan, {"Z": "yes"})
    assert answerer_rewards([execution], Compass(), lambda *_: [1, 1])[0].reward == 0.25


def test_citations():
    cited = "a [N1-R2][N2-R1; x_3-R10] b [1] [N1] N1-R3"
    assert citations(cited) == ["N1-R2", "N2-R1", "x_3-R10"]
    assert without_citations(cited).split() == ["a", "b", "[1]", "[N1]", "N1-R3"]
