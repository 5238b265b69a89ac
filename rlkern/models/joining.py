"""Runs linear layers that share an input, such as q, k and v, as one matmul."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.models.patching import replaced

Siblings = list[nn.Linear]  # in the order of their calls


def find_siblings(model: nn.Module, run: Callable[[], Any]) -> list[Siblings]:
    """The groups of one module's linear layers that `run()` calls once each, on the same tensor."""
    calls: dict[tuple[nn.Module, int], Siblings] = defaultdict(list)
    inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)  # kept, so that no id is used twice

    def record(parent: nn.Module, linear: nn.Linear, args: tuple[Tensor, ...]) -> None:
        if args:
            calls[parent, id(args[0])].append(linear)
            inputs[linear].append(args[0])

    with ExitStack() as hooks:
        for parent in model.modules():
            for child in parent.children():
                if type(child) is nn.Linear:
                    hooks.enter_context(child.register_forward_pre_hook(partial(record, parent)))
        run()
    return [
        group
        for group in calls.values()
        if len(group) > 1
        and all(len(inputs[linear]) == 1 for linear in group)
        and len({(linear.weight.dtype, linear.bias is None) for linear in group}) == 1
    ]


class _Joined:
    """The first layer's call computes every output, and the later calls collect theirs."""

    def __init__(self, group: Siblings) -> None:
        self.sizes = [linear.out_features for linear in group]
        self.weight = torch.cat([linear.weight for linear in group])
        self.bias = None if group[0].bias is None else torch.cat([linear.bias for linear in group])
        self.later: list[Tensor] = []
        for linear, rows in zip(group, self.weight.split(self.sizes), strict=True):
            linear.weight = nn.Parameter(rows, False)  # frees the old one, if it was a copy


def _first(joined: _Joined, _: nn.Linear, x: Tensor) -> Tensor:
    out, *later = nn.functional.linear(x, joined.weight, joined.bias).split(joined.sizes, -1)
    joined.later = later
    return out


def _later(joined: _Joined, _: nn.Linear, x: Tensor) -> Tensor:
    out, *joined.later = joined.later
    return out


@contextmanager
def joined(groups: list[Siblings]) -> Iterator[None]:
    """For a replica that is not trained: its layers get views of the joined weights."""
    with ExitStack() as patches:
        for group in groups:
            shared = _Joined(group)
            patches.enter_context(replaced(group[:1], partial(_first, shared)))
            patches.enter_context(replaced(group[1:], partial(_later, shared)))
        yield
