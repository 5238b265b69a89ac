"""Batched natural-language-inference scoring."""

from rlkern.nli.scorer import NLIScorer

__all__ = ["NLIScorer"]
