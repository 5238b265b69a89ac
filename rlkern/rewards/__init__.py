"""Strings in, numbers out; usable from any trainer."""

from rlkern.rewards.answers import gold_problems, math_correct, math_verdicts
from rlkern.rewards.explanations import answer_coverage, mask_answer
from rlkern.rewards.search import search_reward

__all__ = [
    "answer_coverage",
    "gold_problems",
    "mask_answer",
    "math_correct",
    "math_verdicts",
    "search_reward",
]
