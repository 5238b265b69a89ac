"""A step's batch, and its division into micro-batches by token budget."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rlkern.models.network import HeadInput, Network
from rlkern.models.policy import Policy
from rlkern.models.prefixes import Prefixes, Tokens
from rlkern.rollout.trajectory import Trajectory

_CPU_TOKENS = 1024
_ACTIVATION_SHARE = 0.5  # of the GPU memory that weights, gradients and AdamW leave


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


def default_budget(policy: Policy) -> int:
    """Tokens in a forward pass. It follows the card and the model, and not the memory now free."""
    if policy.device.type != "cuda":
        return _CPU_TOKENS
    config = policy.model.config.get_text_config()
    hidden, layers = config.hidden_size, config.num_hidden_layers
    layer = 64 * hidden + 12 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    token = layer + 4 * hidden * layers if policy.tuning.gradient_checkpointing else layer * layers
    memory = torch.cuda.get_device_properties(policy.device).total_memory
    shards = torch.distributed.get_world_size() if policy.tuning.fsdp else 1
    for weight in policy.model.parameters():  # a trained one may have a 16-bit reference too
        memory -= weight.numel() * (2 + 16 / shards if weight.requires_grad else weight.itemsize)
    return max(512, min(16384, int(_ACTIVATION_SHARE * memory / token)))


def micro_batches(units: Sequence[Unit], tokens: int, packs_to: float) -> Iterator[list[Unit]]:
    """Lists of units that run at most `tokens` tokens, or of one unit.

    Sorting puts shared prefixes together, and those count once. Without packing, padding counts.
    """

    def width(unit: Unit) -> int:
        return max(map(len, unit.sequences()))

    packed = sorted((unit for unit in units if width(unit) <= packs_to), key=Unit.sequences)
    batch: list[Unit] = []
    prefixes = Prefixes()
    for unit in packed:
        for sequence in unit.sequences():
            prefixes.add(sequence)
        if batch and prefixes.count > tokens:
            yield batch
            batch, prefixes = [], Prefixes()
            for sequence in unit.sequences():
                prefixes.add(sequence)
        batch.append(unit)
    if batch:
        yield batch
    batch = []
    for unit in sorted((unit for unit in units if width(unit) > packs_to), key=width):
        if batch and (len(batch) + 1) * len(unit.trajectories) * width(unit) > tokens:
            yield batch
            batch = []
        batch.append(unit)
    if batch:
        yield batch
