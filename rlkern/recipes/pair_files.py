"""Ready-made preference pairs, in TRL's `prompt`, `chosen` and `rejected` columns."""

from dataclasses import dataclass

from rlkern.models.text import Prompt
from rlkern.train.data import Row
from rlkern.train.examples import Example


@dataclass(frozen=True)
class Pair(Example):
    chosen: str
    rejected: str


def holds_pairs(row: Row) -> bool:
    return "chosen" in row.values or "rejected" in row.values


def _split(row: Row, name: str) -> tuple[Prompt, str]:
    """The turns before a reply, if the column has them, and the reply."""
    value = row.prompt(name)
    if isinstance(value, str):
        return (), value
    if value[-1][0] != "assistant":
        raise row.error(f"{name!r} must end with a message whose role is 'assistant'")
    return value[:-1], value[-1][1]


def read_pair(row: Row) -> Pair:
    (context, chosen), (other, rejected) = _split(row, "chosen"), _split(row, "rejected")
    if context != other:
        raise row.error("'chosen' and 'rejected' differ before their last message")
    if context and context[0][0] == "assistant":
        raise row.error("'chosen' must be one reply, or a whole conversation that ends in one")
    return Pair(context or row.prompt("prompt"), chosen, rejected)
