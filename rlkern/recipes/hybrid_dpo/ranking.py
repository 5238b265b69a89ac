"""Turns scored candidates into preference pairs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from rlkern.recipes.hybrid_dpo.balance import Balance, Habits
from rlkern.recipes.hybrid_dpo.questions import Question
from rlkern.rewards.explanations import REWARDS, Signals, restatement
from rlkern.rewards.thinking import after_thinking
from rlkern.rollout.trajectory import Trajectory

ENOUGH_PAIRS = 150  # for the multiplicative reward to be chosen


def explanation(trajectory: Trajectory) -> str:
    """What is rated: the reply, without the thinking before it."""
    return after_thinking(trajectory.text)


class Candidate(NamedTuple):
    trajectory: Trajectory
    signals: Signals

    def habits(self, answer: str) -> Habits:
        return Habits(self.signals.words, restatement(explanation(self.trajectory), answer))


class Group(NamedTuple):
    question: Question
    candidates: list[Candidate]


class Ranking(NamedTuple):
    reward: str
    pairs: list[tuple[Question, Candidate, Candidate]]  # chosen, then rejected
    dropped: Counter[str]  # questions, by the rule that they fell to
    balance: Balance | None

    def describe(self) -> str:
        total = len(self.pairs) + self.dropped.total()
        counts = "".join(f"; {count} had {rule}" for rule, count in self.dropped.most_common())
        return f"{len(self.pairs)} pairs from {total} questions ({self.reward} reward){counts}"

    def rows(self) -> Iterator[dict[str, Any]]:
        """The pairs in TRL's columns."""
        reward = REWARDS[self.reward]
        for question, chosen, rejected in self.pairs:
            yield {
                "prompt": question.prompt,
                "chosen": chosen.trajectory.text,
                "rejected": rejected.trajectory.text,
                "chosen_reward": reward(chosen.signals),
                "rejected_reward": reward(rejected.signals),
            }


def candidate_rows(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for question, candidates in groups:
        for trajectory, signals in candidates:
            computed = {k: v for k, v in signals._asdict().items() if not math.isnan(v)}
            texts = {
                "prompt": question.prompt,
                "answer": question.answer,
                "explanation": trajectory.text,
            }
            yield {**texts, "finished": trajectory.finished, **computed}


def _extend(ranking: Ranking, group: Group, min_gap: float) -> None:
    """Pairs the question's best candidate with its worst, by their reward less their cost."""
    (question, candidates), reward, balance = group, REWARDS[ranking.reward], ranking.balance

    distinct = [*{text: c for c in candidates if (text := c.trajectory.text.strip())}.values()]
    rewards = [reward(candidate.signals) for candidate in distinct]
    habits = [candidate.habits(question.answer) for candidate in distinct]
    costs = [balance.cost(own) if balance else 0.0 for own in habits]

    def gap(pair: tuple[int, ...]) -> float:
        """A cost settles a tie or drops a pair, but never overturns the reward."""
        chosen, rejected = pair
        ahead = rewards[chosen] - rewards[rejected]
        return ahead if ahead <= -min_gap else ahead - costs[chosen] + costs[rejected]

    pairs = permutations(range(len(distinct)), 2)
    allowed = [pair for pair in pairs if reward.passes(distinct[pair[0]].signals)]
    if len(distinct) < 2:
        ranking.dropped["fewer than two different candidates"] += 1
    elif not allowed:
        ranking.dropped["no candidate that covers the answer"] += 1
    elif gap(best := max(allowed, key=gap)) < min_gap or not gap(best):
        ranking.dropped[f"best and worst closer than {min_gap:g} (--min-gap)"] += 1
    else:
        ranking.pairs.append((question, distinct[best[0]], distinct[best[1]]))
        if balance:
            balance.add(habits[best[0]], habits[best[1]])


class Ranker:
    """Ranks groups as they arrive. `auto` keeps both of the rankings that it chooses between."""

    def __init__(self, reward: str, min_gap: float, *, balance: bool) -> None:
        names = ("multiplicative", "additive") if reward == "auto" else (reward,)
        self.rankings = [
            Ranking(name, [], Counter(), Balance() if balance else None) for name in names
        ]
        self.min_gap = min_gap
        self.domains: set[str] = set()

    def add(self, groups: Sequence[Group]) -> Ranking:
        """Returns the ranking of all groups so far."""
        self.domains.update(group.question.domain for group in groups)
        for ranking in self.rankings:
            for group in groups:
                _extend(ranking, group, self.min_gap)
        first, fallback = self.rankings[0], self.rankings[-1]
        return first if len(first.pairs) >= ENOUGH_PAIRS and len(self.domains) <= 1 else fallback
