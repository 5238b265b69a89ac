"""Checks of tensor arguments. Each error names the argument."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.options import InputError

IGNORE_INDEX = -100
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without importing torch.distributed.tensor."""
    return hasattr(tensor, "placements")


def check_tensor(
    name: str,
    tensor: Tensor,
    *shapes: Sequence[int],
    device: torch.device | None = None,
    kind: str = "any",
) -> None:
    """`kind` is float, integer or any. With no `shapes`, every shape passes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if is_sharded(tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise TypeError(f"{name} must be a dense local tensor, not a sharded, sparse or meta one")
    whole = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
    fits = {"float": tensor.dtype in _FLOATS, "integer": whole, "any": True}[kind]
    if tensor.is_complex() or not fits:
        wanted = {"float": "a floating-point", "integer": "an integer", "any": "a real"}[kind]
        raise TypeError(f"{name} must have {wanted} dtype, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the other tensors are on {device}")
    if shapes and not any(tuple(tensor.shape) == tuple(shape) for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")


def check_tokens(name: str, rows: Tensor, targets: Tensor, mask: Tensor | None) -> None:
    """`rows` is hidden states or logits, and `targets` and `mask` have one entry a row."""
    check_tensor(name, rows, kind="float")
    if rows.dim() not in (2, 3) or rows.shape[-1] == 0:
        raise InputError(f"{name} must have 2 or 3 dimensions, the last not empty: {rows.shape}")
    check_tensor("targets", targets, rows.shape[:-1], device=rows.device, kind="integer")
    if mask is not None:
        check_tensor("mask", mask, targets.shape, device=rows.device)


def scored_tokens(targets: Tensor, mask: Tensor | None) -> Tensor:
    scored = targets != IGNORE_INDEX
    return scored if mask is None else scored & mask.bool()


class Fault(NamedTuple):
    """A condition on values. It is read together with others, so that a call syncs once."""

    where: Tensor
    values: Tensor
    name: str
    rule: str


def mask_faults(name: str, mask: Tensor) -> list[Fault]:
    if mask.dtype == torch.bool:
        return []
    return [Fault((mask != 0) & (mask != 1), mask, name, "must be 0 or 1")]


def token_faults(targets: Tensor, mask: Tensor | None, scored: Tensor, vocab: int) -> list[Fault]:
    outside = scored & (targets != targets.clamp(0, vocab - 1))
    faults = [Fault(outside, targets, "targets", "must be an id in the vocabulary, or -100")]
    return faults if mask is None else faults + mask_faults("mask", mask)


def read_checked(faults: Sequence[Fault], *numbers: Tensor) -> list[int]:
    """Raises the first fault, or returns the integer tensors `numbers` as one list."""
    flags = [fault.where.any() for fault in faults]
    values = torch.cat([tensor.reshape(-1).long() for tensor in (*flags, *numbers)]).tolist()
    for fault, raised in zip(faults, values, strict=False):
        if raised:
            at = fault.where.nonzero()[0].tolist()
            value = fault.values[tuple(at)].item()
            raise InputError(f"{fault.name}{at or ''} is {value}, but {fault.rule}")
    return values[len(faults) :]


def can_read(tensor: Tensor) -> bool:
    """Whether looking at the values is free: no host sync and no graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def check_unsynced(faults: Sequence[Fault]) -> None:
    """Raises at once where that is free, and otherwise as a device-side assertion."""
    if faults and can_read(faults[0].where):
        read_checked(faults)
        return
    for fault in faults:
        torch._assert_async(~fault.where.any(), f"rlkern: {fault.name} {fault.rule}")


def checker(mask: Tensor | None, targets: Tensor) -> Callable[[Sequence[Fault]], object]:
    """Packed input with no mask is never read from the device; other input is read once."""
    unsynced = torch.compiler.is_compiling() or (mask is None and targets.dim() == 1)
    return check_unsynced if unsynced else read_checked
