"""Keeps preference pairs from teaching a model to write more, or to restate the answer."""

from dataclasses import dataclass
from typing import NamedTuple

_LENGTH_GAIN, _RESTATEMENT_GAIN = 0.01, 0.1  # how fast each price follows its excess
# Training toward entailment raises restatement even on level pairs, so they lean against it.
_RESTATEMENT_MARGIN = 0.08
_MOST_EXCESS = 15.0  # a short answer, such as "42", leaves no room for that margin at any price


class Habits(NamedTuple):
    """What a reward may favour in an explanation, though it makes it no better."""

    words: int
    restatement: float


@dataclass
class Balance:
    """A price for each habit, which grows with how far the pairs so far have favoured it.

    DPO teaches whatever sets chosen texts apart from rejected ones. Ranking by reward less cost
    keeps that difference near 0 for each habit, whatever the scale of the reward's bias.
    """

    excess_words: int = 0  # of the chosen over the rejected, summed over the pairs
    excess_restatement: float = 0
    words: int = 0  # of both
    texts: int = 0

    def cost(self, habits: Habits) -> float:
        typical = max(1, self.words) / max(1, self.texts)
        length = max(0, self.excess_words) * habits.words / typical**2
        restating = max(0, self.excess_restatement) * habits.restatement
        return _LENGTH_GAIN * length + _RESTATEMENT_GAIN * restating

    def add(self, chosen: Habits, rejected: Habits) -> None:
        self.excess_words += chosen.words - rejected.words
        lead = chosen.restatement - rejected.restatement + _RESTATEMENT_MARGIN
        self.excess_restatement = min(self.excess_restatement + lead, _MOST_EXCESS)
        self.words += chosen.words + rejected.words
        self.texts += 2
