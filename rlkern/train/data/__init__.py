"""Reads data sets as they stand: a source into rows, and a row into prompts and replies."""

from rlkern.train.data.multiple_choice import choices
from rlkern.train.data.prompts import read_problem, read_prompt, read_task
from rlkern.train.data.replies import Reply, holds_pairs, read_conversation, read_pair
from rlkern.train.data.row import Row, Unusable
from rlkern.train.data.selection import hold_out, question_key, usable
from rlkern.train.data.sources import Source, read_rows

__all__ = [
    "Reply",
    "Row",
    "Source",
    "Unusable",
    "choices",
    "hold_out",
    "holds_pairs",
    "question_key",
    "read_conversation",
    "read_pair",
    "read_problem",
    "read_prompt",
    "read_rows",
    "read_task",
    "usable",
]
