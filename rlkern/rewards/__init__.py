"""Strings in, numbers out; usable from any trainer."""

from rlkern.rewards.answers import math_correct
from rlkern.rewards.explanations import answer_coverage, mask_answer
from rlkern.rewards.search import search_reward

__all__ = ["answer_coverage", "mask_answer", "math_correct", "search_reward"]
