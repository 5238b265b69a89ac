"""Which rows go through the head, in which order and in which chunks. Holds the one host sync."""

from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from rlkern.head.arguments import Arguments
from rlkern.head.checks import Fault, can_read, check_unsynced, read_checked, token_faults
from rlkern.kernels.head.contract import Rows

UNITS = ("token", "sequence", "pair", "batch")


class Layout(NamedTuple):
    """The scored tokens in the order in which the loop takes them. A chunk is a slice of that."""

    order: Tensor | None  # positions in the flat batch, live ones first; None for all, as given
    targets: Tensor  # in that order
    live: int  # how many rows need a gradient
    groups: list[list[slice]]  # a group holds whole units, in one chunk unless a unit is too big
    holes: bool = False  # whether rows with a target of -100 may remain

    def positions(self, chunk: slice) -> Tensor | slice:
        return chunk if self.order is None else self.order[chunk]

    def rows(self, chunk: slice) -> Rows:
        return Rows(self.positions(chunk), self.targets[chunk], self.holes)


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


def faults_of(args: Arguments, vocab: int) -> list[Fault]:
    faults = token_faults(args.targets, args.mask, args.scored, vocab)
    if args.num_tokens is None:
        return faults
    count = args.scored.sum()
    return [
        *faults,
        Fault(count != args.num_tokens, count, "the scored count", "must be num_tokens"),
    ]


def cut_chunks(args: Arguments, vocab: int, capacity: int, *, balance: bool) -> Layout:
    """`capacity` is the most rows in a chunk. Without `balance` the first chunk is full."""
    if args.order:
        (positions, ids, holes), live_count = args.order
        groups = _cut(len(ids), [], capacity, balance)
        return Layout(cast(Tensor, positions), ids, live_count, groups, holes)
    targets, total, faults = args.targets.reshape(-1), args.targets.numel(), faults_of(args, vocab)
    if (count := args.num_tokens) is not None:
        check_unsynced(faults)
        rows = args.scored.reshape(-1).to(torch.uint8).argsort(stable=True, descending=True)[:count]
        return Layout(rows, targets[rows], count, _cut(count, [], capacity, balance))
    packed = args.mask is None and args.targets.dim() == 1
    if packed and not (can_read(targets) or args.skip_dead or args.shard):
        check_unsynced(faults)
        return Layout(None, targets.contiguous(), total, _cut(total, [], capacity, balance), True)

    scored = _by_unit(args.scored, args.unit)
    live = scored if args.live is None else scored & _by_unit(args.live, args.unit)
    sizes = []
    if args.unit in ("sequence", "pair"):
        live = scored if live is scored else scored & live.any(1, keepdim=True)
        sizes = [live.sum(1)]
    # A GPU stands idle until the first matmul, so everything is counted in one reduction.
    flags = [flag.reshape(-1) for flag in (scored, live, *(fault.where for fault in faults))]
    counts = torch.stack(flags).sum(1)
    count, live_count, *rest = (torch.cat([counts, *sizes]) if sizes else counts).tolist()
    if any(rest[: len(faults)]):
        read_checked(faults)
    units = rest[len(faults) :]

    order = None
    if live_count < total or args.unit == "pair":
        priority = scored.to(torch.uint8) + live
        order = priority.reshape(-1).argsort(stable=True, descending=True)[:count]
        if args.unit == "pair":
            positions = torch.arange(total, device=order.device).view(args.targets.shape)
            order = _by_unit(positions, "pair").reshape(-1)[order]
        targets = targets[order]
    return Layout(order, targets.contiguous(), live_count, _cut(count, units, capacity, balance))
