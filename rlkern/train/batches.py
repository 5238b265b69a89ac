"""A step's batch, and its division into micro-batches by token budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlkern.models.network import HeadInput, Network
from rlkern.models.prefixes import Tokens
from rlkern.rollout.trajectory import Trajectory


@dataclass(frozen=True)
class Unit:
    """Trajectories that must share a micro-batch, and what the recipe's loss needs for them."""

    trajectories: tuple[Trajectory, ...]
    count: int  # what it adds to the step's normaliser
    data: Any = None
    live: bool = True  # false if it has no gradient, and so needs no forward pass

    def sequences(self) -> list[Tokens]:
        return [(row.prompt + row.completion)[:-1] for row in self.trajectories]


@dataclass(frozen=True)
class Batch:
    """This process's part of one step."""

    units: list[Unit]
    metrics: Mapping[str, Sequence[float]] = field(default_factory=dict)  # logged as means
    samples: Sequence[Mapping[str, Any]] = ()  # for samples.jsonl


def head_input(network: Network, units: Sequence[Unit]) -> HeadInput:
    """Rows are each unit's first trajectory, then each unit's second, as `dpo_loss` wants."""
    columns = zip(*(unit.trajectories for unit in units), strict=True)
    return network.head_input([row for column in columns for row in column])
