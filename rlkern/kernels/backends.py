"""Which back ends can run on a device, and which one a call gets."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from rlkern.options import BACKENDS, InputError, check_choice

# `triton-product` is `triton` with the head's matmul in Triton too, in place of the library's.
TRITON = ("triton", "triton-product")
NAMES = BACKENDS
_PREFERRED = {"cpu": ["cpu"], "cuda": ["triton", "cuda"]}


def resolve_device(device: torch.device | str | None = None) -> torch.device:
    """`device` with its index filled in. By default it is the GPU, if there is one."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=default if device is None else device).device


@cache
def card(device: torch.device) -> tuple[str, bool]:
    """The GPU's name, and whether rlkern's kernels are built for it."""
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.major >= 8 and not torch.version.hip


@cache
def _missing(name: str) -> str | None:
    try:
        import_module("triton" if name in TRITON else f"rlkern._{name}")
    except ImportError as error:
        tool = {"cpu": "a C++ compiler", "cuda": "nvcc"}.get(name)
        remedy = f"reinstall rlkern with {tool} on the PATH" if tool else "install triton"
        return f"it is not installed ({error}); {remedy}"
    return None


def obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the named back end cannot serve such tensors, or None if it can."""
    if name == "torch":
        return None
    if dtype == torch.float64:
        return "it does not compute in float64"
    interpreted = name in TRITON and os.environ.get("TRITON_INTERPRET") == "1"
    wanted = "cpu" if name == "cpu" else "cuda"
    if device.type != wanted and not interpreted:
        return f"it needs {wanted} tensors, and these are on {device}"
    if device.type == "cuda" and not card(device)[1]:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return _missing(name)


def choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """`auto` takes the first back end that works. One asked for by name never falls back."""
    check_choice("backend", name, ("auto", *NAMES))
    for candidate in [*_PREFERRED.get(device.type, []), "torch"] if name == "auto" else [name]:
        if not (reason := obstacle(candidate, device, dtype)):
            return candidate
    raise InputError(f"backend={name!r} cannot run: {reason}")


def triton_or_reference(
    package: str, name: str, device: torch.device, dtype: torch.dtype
) -> ModuleType:
    """The selection of an operation that has only these two forms."""
    form = "triton" if choose(name, device, dtype) in TRITON else "reference"
    return import_module(f"{package}.{form}")
