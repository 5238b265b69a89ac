"""Cuts a batch into micro-batches by a budget of tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rlkern.models.mixers import Layer, Recurrence
from rlkern.models.prefixes import Prefixes, Tokens

Unit = Sequence[Tokens]  # sequences that must share a micro-batch
CPU_TOKENS = 1024
_ACTIVATION_SHARE = 0.5  # of the GPU memory that weights, gradients and AdamW leave
# How many tokens of gathered paths cost as much memory as one token that runs through the model.
# Attention holds its keys for one layer at a time, but a recurrence saves its activations.
_KEYS_PER_TOKEN, _STEPS_PER_TOKEN = 16, 2


def default_budget(model: Any, memory: int, checkpointing: bool = False, shards: int = 1) -> int:
    """Tokens in a forward pass on a GPU with `memory` bytes in all, however many are now free."""
    config = model.config.get_text_config()
    hidden, layers = config.hidden_size, config.num_hidden_layers
    layer = 64 * hidden + 12 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    token = layer + 4 * hidden * layers if checkpointing else layer * layers
    weights = sum(  # a trained weight may have a 16-bit reference too
        weight.numel() * (2 + 16 / shards if weight.requires_grad else weight.itemsize)
        for weight in model.parameters()
    )
    return max(512, min(16384, int(_ACTIVATION_SHARE * (memory - weights) / token)))


def device_budget(model: Any, device: torch.device, checkpointing: bool, shards: int) -> int:
    if device.type != "cuda":
        return CPU_TOKENS
    memory = torch.cuda.get_device_properties(device).total_memory
    return default_budget(model, memory, checkpointing, shards)


class _Load:
    """The size of a packed micro-batch as it grows: its tokens, or its gathered paths if more."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        recurrent = any(isinstance(layer, Recurrence) for layer in layers)
        self.per_token = _STEPS_PER_TOKEN if recurrent else _KEYS_PER_TOKEN
        self.prefixes, self.gathered = Prefixes(), 0

    def add(self, unit: Unit) -> float:
        before = len(self.prefixes.segments)
        for sequence in unit:
            self.prefixes.add(sequence)
        self.gathered += sum(len(path) for _, path in self.prefixes.segments[before:])
        return max(self.prefixes.count, self.gathered / self.per_token)


def packed_batches(
    units: Sequence[Unit], budget: int, layers: Sequence[Layer]
) -> Iterator[list[int]]:
    """Sorting puts shared prefixes together, and those count once.

    A unit that is over the budget by itself runs with checkpointing. Units that share most of their
    tokens with it join it, up to twice its size, so a long prompt still runs once.
    """
    batch: list[int] = []
    load, first = _Load(layers), 0.0
    for index in sorted(range(len(units)), key=lambda index: list(units[index])):
        before = load.prefixes.count
        size = load.add(units[index])
        mostly_shared = 2 * (load.prefixes.count - before) <= sum(map(len, units[index]))
        if batch and size > (2 * first if first > budget and mostly_shared else budget):
            yield batch
            batch, load = [], _Load(layers)
            size = load.add(units[index])
        first = first if batch else size
        batch.append(index)
    if batch:
        yield batch


def padded_batches(units: Sequence[Unit], budget: int) -> Iterator[list[int]]:
    """Sorting puts similar lengths together, and padding counts."""
    widths = [max(map(len, unit)) for unit in units]
    batch: list[int] = []
    rows = 0
    for index in sorted(range(len(units)), key=widths.__getitem__):
        rows += len(units[index])
        if batch and rows * widths[index] > budget:
            yield batch
            batch, rows = [], len(units[index])
        batch.append(index)
    if batch:
        yield batch
