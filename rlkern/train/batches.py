"""A step's batch, and its division into micro-batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from rlkern.models.network import HeadInput, Network
from rlkern.rollout.trajectory import Trajectory


@dataclass(frozen=True)
class Sample:
    """Trajectories that must share a micro-batch. An algorithm adds what its loss needs."""

    trajectories: tuple[Trajectory, ...]
    count: int  # what it adds to the step's normaliser
    live: bool = field(default=True, kw_only=True)  # false if it has no gradient, so needs no pass

    @property
    def share(self) -> int:
        """Its weight in the means that the loss logs."""
        return self.count

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        trajectories: Any = tuple(map(Trajectory.from_json, fields["trajectories"]))
        return cls(**fields | {"trajectories": trajectories})


S = TypeVar("S", bound=Sample)


@dataclass(frozen=True)
class Batch(Generic[S]):
    """This rank's part of one step."""

    samples: list[S]
    metrics: Mapping[str, Sequence[float]] = field(default_factory=dict)  # logged as means
    logs: Sequence[Mapping[str, Any]] = ()  # for samples.jsonl
    no_signal: str | None = None  # why the whole step has nothing to learn from, if it has not


def head_input(network: Network, samples: Sequence[Sample]) -> HeadInput:
    """Rows are each sample's first trajectory, then each one's second, as `dpo_loss` wants."""
    columns = zip(*(sample.trajectories for sample in samples), strict=True)
    return network.head_input([row for column in columns for row in column])


def micro_batches(
    network: Network, samples: Sequence[Sample], tokens: int | None
) -> Iterator[list[int]]:
    """The indices of each forward pass's samples."""
    sequences = [[(t.prompt + t.completion)[:-1] for t in s.trajectories] for s in samples]
    return network.micro_batches(sequences, tokens)
