"""One file an algorithm. Each gives the trainer its batches and its loss."""

from rlkern.algorithms.dpo import DPO
from rlkern.algorithms.grpo import GRPO
from rlkern.algorithms.sft import SFT

__all__ = ["DPO", "GRPO", "SFT"]
