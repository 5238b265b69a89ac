"""Which rows go through the head, in which order and in which chunks. Holds the one host sync."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.head.arguments import Call
from rlkern.head.checks import can_read, check_unsynced, read_checked, token_faults

UNITS = ("token", "sequence", "pair", "batch")


class Plan(NamedTuple):
    order: Tensor | None  # positions in the flat batch, live ones first; None for all, as given
    targets: Tensor  # in that order
    live: int  # how many rows need a gradient
    groups: list[list[slice]]  # a group holds whole units, in one chunk unless a unit is too big
    holes: bool = False  # whether rows with a target of -100 may remain

    @property
    def chunks(self) -> list[slice]:
        return [chunk for group in self.groups for chunk in group]


def _by_unit(per_token: Tensor, unit: str) -> Tensor:
    return torch.cat(per_token.tensor_split(2), 1) if unit == "pair" else per_token


def _cut(count: int, units: list[int], capacity: int, balance: bool) -> list[list[slice]]:
    """Packs `units` whole. The rows after them may be cut anywhere."""
    if balance and not units and count > capacity:
        even = -(-count // -(-count // capacity))
        capacity = min(capacity, even + -even % 128)
    cuts, end = [0], 0
    for size in filter(None, units):
        if end + size - cuts[-1] > capacity and end > cuts[-1]:
            cuts.append(end)
        end += size
    cuts += [*range(max(end, cuts[-1] + capacity), count, capacity), count]
    return [
        [slice(at, min(at + capacity, stop)) for at in range(start, stop, capacity)]
        for start, stop in pairwise(cuts)
        if stop > start
    ]


def make_plan(call: Call, vocab: int, capacity: int, *, balance: bool) -> Plan:
    """`capacity` is the most rows in a chunk. Without `balance` the first chunk is full."""
    targets, total = call.targets.reshape(-1), call.targets.numel()
    faults = token_faults(call.targets, call.mask, call.scored, vocab)
    packed = call.mask is None and call.targets.dim() == 1
    if packed and not (can_read(targets) or call.skip_dead or call.shard):
        check_unsynced(faults)
        return Plan(None, targets.contiguous(), total, _cut(total, [], capacity, balance), True)

    scored = _by_unit(call.scored, call.unit)
    live = scored if call.live is None else scored & _by_unit(call.live, call.unit)
    sizes = []
    if call.unit in ("sequence", "pair"):
        live = scored if live is scored else scored & live.any(1, keepdim=True)
        sizes = [live.sum(1)]
    # A GPU stands idle until the first product, so everything is counted in one reduction.
    flags = [flag.reshape(-1) for flag in (scored, live, *(fault.where for fault in faults))]
    counts = torch.stack(flags).sum(1)
    count, live_count, *rest = (torch.cat([counts, *sizes]) if sizes else counts).tolist()
    if any(rest[: len(faults)]):
        read_checked(faults)
    units = rest[len(faults) :]

    order = None
    if live_count < total or call.unit == "pair":
        rank = scored.to(torch.uint8) + live
        order = rank.reshape(-1).argsort(stable=True, descending=True)[:count]
        if call.unit == "pair":
            positions = torch.arange(total, device=order.device).view(call.targets.shape)
            order = _by_unit(positions, "pair").reshape(-1)[order]
        targets = targets[order]
    return Plan(order, targets.contiguous(), live_count, _cut(count, units, capacity, balance))
