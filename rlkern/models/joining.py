"""Runs linear layers that share an input, such as q, k and v, as one matmul."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.models.patching import replaced

# A group's linear layers, in the order of their calls. A name is the same in every decoder layer.
Siblings = dict[str, nn.Linear]


def _find_siblings(model: nn.Module, run: Callable[[], Any]) -> list[Siblings]:
    calls: dict[tuple[nn.Module, int], Siblings] = defaultdict(dict)
    inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)  # kept, so that no id is used twice

    def record(parent: nn.Module, name: str, linear: Any, args: tuple[Tensor, ...]) -> None:
        if args:
            calls[parent, id(args[0])][f"{type(parent).__name__}.{name}"] = linear
            inputs[linear].append(args[0])

    with ExitStack() as hooks:
        for parent in model.modules():
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    hook = partial(record, parent, name)
                    hooks.enter_context(child.register_forward_pre_hook(hook))
        run()
    return [
        group
        for group in calls.values()
        if len(group) > 1
        and all(len(inputs[linear]) == 1 for linear in group.values())
        and len({(linear.weight.dtype, linear.bias is None) for linear in group.values()}) == 1
    ]


def _first(outputs: dict[str, Tensor], linear: Any, x: Tensor) -> Tensor:
    weight, bias, names, sizes = linear.joined
    parts = nn.functional.linear(x, weight, bias).split(sizes, -1)
    outputs.update(zip(names[1:], parts[1:], strict=True))
    return parts[0]


def _later(outputs: dict[str, Tensor], name: str, _: nn.Linear, x: Tensor) -> Tensor:
    return outputs.pop(name)


class Joiner:
    """Finds the groups of one module's linear layers that `run()` calls once, on the same tensor.

    When they are joined, the first call computes every output, and the later ones collect theirs.
    """

    def __init__(self, model: nn.Module, run: Callable[[], Any]) -> None:
        self.groups = _find_siblings(model, run)
        self._outputs: dict[str, Tensor] = {}  # one for all layers, so that they compile alike

    @contextmanager
    def joined(self) -> Iterator[None]:
        """For a replica that is not trained: its layers get views of the joined weights."""
        with ExitStack() as patches:
            patches.callback(self._outputs.clear)
            for group in self.groups:
                linears = list(group.values())
                sizes = tuple(linear.out_features for linear in linears)
                weight = torch.cat([linear.weight for linear in linears])
                bias = None if linears[0].bias is None else torch.cat([x.bias for x in linears])
                for linear, rows in zip(linears, weight.split(sizes), strict=True):
                    linear.weight = nn.Parameter(rows, False)  # frees the old one, if it is a copy
                # On the module: torch.compile would tell a patch's arguments apart by identity.
                vars(linears[0])["joined"] = weight, bias, tuple(group), sizes
                patches.callback(vars(linears[0]).pop, "joined")
                patches.enter_context(replaced(linears[:1], partial(_first, self._outputs)))
                for name, linear in list(group.items())[1:]:
                    patches.enter_context(replaced([linear], partial(_later, self._outputs, name)))
            yield
