"""Copies of a model's modules that share its weights, have none, or are given others."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.head.checks import is_sharded


def whole(tensor: Tensor) -> Tensor:
    """A weight or its optimiser state. If it is sharded, every rank must ask for it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def copy_modules(module: nn.Module, weight_of: Callable[[Tensor], Tensor]) -> Any:
    """New modules, configs and buffers around `weight_of` each of the module's weights."""
    weights = {id(p): nn.Parameter(weight_of(p), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, weights)


def hollow(module: nn.Module) -> Any:
    """A copy with no weights."""
    return copy_modules(module, lambda weight: weight.new_empty(0)).requires_grad_(False)


def fingerprint(model: nn.Module) -> str:
    """Tells whether a resumed run starts from the same weights. LoRA's A starts at random."""
    weights = (weight for name, weight in model.named_parameters() if ".lora_A." not in name)
    samples = torch.cat([weight.detach().flatten()[:64].float().cpu() for weight in weights])
    return hashlib.sha256(samples.numpy().tobytes()).hexdigest()


def bind(model: nn.Module, weights: Mapping[str, Tensor] | None) -> None:
    """Gives a replica these tensors as its weights, with no copy; or takes its weights away."""
    wrapped: dict[int, nn.Parameter] = {}
    for prefix, module in model.named_modules():
        for name, old in module._parameters.items():
            if old is not None:
                new = (
                    old.new_empty(0) if weights is None else weights[f"{prefix}.{name}".lstrip(".")]
                )
                key = id(old if weights is None else new)
                module._parameters[name] = wrapped.setdefault(key, nn.Parameter(new, False))
