"""One interface and four back ends: `torch`, `cpu`, `triton` and `cuda`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from rlkern.kernels import reference
from rlkern.kernels.interface import RowKernels
from rlkern.kernels.native import NativeKernels
from rlkern.objectives import advantages as groups
from rlkern.objectives import policy, preference
from rlkern.options import InputError, check_choice

NAMES = ("torch", "cpu", "triton", "cuda")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}


@dataclass(frozen=True)
class Backend:
    """The row kernels, and the core objectives where a back end has its own."""

    name: str
    rows: RowKernels
    token_terms: Callable[..., policy.TokenTerms] = policy.token_terms
    pair_terms: Callable[..., preference.PairTerms] = preference.pair_terms
    advantages: Callable[..., Tensor] = groups.advantages
    t2t_advantages: Callable[..., tuple[Tensor, Tensor]] = groups.t2t_advantages


_TORCH = Backend("torch", reference)


@cache
def _load(name: str) -> Backend | str:
    """The back end, or why it does not load."""
    try:
        if name != "triton":
            return Backend(name, NativeKernels(name))
        from rlkern.kernels import triton

        return Backend(
            name,
            triton.rows,
            triton.token_terms,
            triton.pair_terms,
            triton.advantages,
            triton.t2t_advantages,
        )
    except ImportError as error:
        compiler = "nvcc" if name == "cuda" else "a C++ compiler"
        remedy = "install triton" if name == "triton" else f"reinstall rlkern with {compiler}"
        return f"it is not installed ({error}); {remedy}"


def find(name: str, device: torch.device, dtype: torch.dtype) -> Backend | str:
    """The named back end, or why it cannot serve this device and dtype."""
    if name == "torch":
        return _TORCH
    if dtype == torch.float64:
        return "it does not compute in float64"
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    wanted = "cpu" if name == "cpu" else "cuda"
    if device.type != wanted and not interpreted:
        return f"it needs {wanted} tensors, and these are on {device}"
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)
    ):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return _load(name)


def select(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """`auto` takes the first back end that works. One asked for by name never falls back."""
    check_choice("backend", name, ("auto", *NAMES))
    for candidate in (*_PREFERRED.get(device.type, ()), "torch") if name == "auto" else (name,):
        found = find(candidate, device, dtype)
        if isinstance(found, Backend):
            return found
    raise InputError(f"backend={name!r} cannot run: {found}")


def formulas(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """`select` for the objectives. torch.compile gets the PyTorch ones, which it can fuse."""
    return _TORCH if torch.compiler.is_compiling() else select(name, device, dtype)
