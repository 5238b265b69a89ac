"""One interface and four back ends: `torch`, `cpu`, `triton` and `cuda`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from rlkern.kernels import decoding, encoder, gathered, products, reference, routes
from rlkern.kernels.interface import RowKernels, Tile
from rlkern.kernels.native import CpuDecoding, NativeKernels
from rlkern.objectives import advantages as groups
from rlkern.objectives import policy, preference
from rlkern.options import InputError, check_choice

# `triton-product` is `triton` with the Triton product in place of the library's.
NAMES = ("torch", "cpu", "triton", "triton-product", "cuda")
_PREFERRED = {"cpu": ["cpu"], "cuda": ["triton", "cuda"]}


@dataclass(frozen=True)
class Backend:
    """The row kernels. The rest is plain PyTorch, unless a back end has its own."""

    name: str
    rows: RowKernels
    product: Callable[..., Tensor] | None = None  # a product with `rows.score` as its epilogue
    gathered: ModuleType = gathered
    encoder: ModuleType = encoder
    decoding: Any = decoding
    scale_into: Callable[[Tensor, Tensor, Tensor], Tensor] = products.scale_into
    token_terms: Callable[..., policy.TokenTerms] = policy.token_terms
    pair_terms: Callable[..., preference.PairTerms] = preference.pair_terms
    advantages: Callable[..., Tensor] = groups.advantages
    t2t_advantages: Callable[..., tuple[Tensor, Tensor]] = groups.t2t_advantages


_TORCH = Backend("torch", reference)


@cache
def _load(name: str, tile: Tile = routes.DEFAULT_TILE) -> Backend | str:
    """The back end, or why it does not load."""
    try:
        if name == "cpu":
            return Backend(name, NativeKernels(name), decoding=CpuDecoding())
        if name == "cuda":
            return Backend(name, NativeKernels(name))
        from rlkern.kernels import triton
    except ImportError as error:
        tool = {"cpu": "a C++ compiler", "cuda": "nvcc"}.get(name)
        remedy = f"reinstall rlkern with {tool} on the PATH" if tool else "install triton"
        return f"it is not installed ({error}); {remedy}"
    return Backend(
        name,
        triton.rows,
        partial(triton.product.score, tile=tile) if name == "triton-product" else None,
        triton.gathered,
        triton.encoder,
        triton.decoding,
        triton.scaling.scale_into,
        triton.policy.token_terms,
        triton.preference.pair_terms,
        triton.groups.advantages,
        triton.groups.t2t_advantages,
    )


@cache
def _card(device: torch.device) -> tuple[str, bool]:
    """The GPU's name, and whether rlkern's kernels are built for it."""
    card = torch.cuda.get_device_properties(device)
    return card.name, card.major >= 8 and not torch.version.hip


def resolve_device(device: torch.device | str | None = None) -> torch.device:
    """`device` with its index filled in. By default it is the GPU, if there is one."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=default if device is None else device).device


def find(
    name: str, device: torch.device, dtype: torch.dtype, width: int | None = None
) -> Backend | str:
    """The named back end, or why it cannot serve. `width` is H, for calls that have a head."""
    if name == "torch":
        return _TORCH
    if dtype == torch.float64:
        return "it does not compute in float64"
    interpreted = name.startswith("triton") and os.environ.get("TRITON_INTERPRET") == "1"
    wanted = "cpu" if name == "cpu" else "cuda"
    if device.type != wanted and not interpreted:
        return f"it needs {wanted} tensors, and these are on {device}"
    if device.type == "cuda" and not _card(device)[1]:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    if name == "triton-product" and width and (dtype != torch.bfloat16 or width % 8):
        return "it needs bfloat16 and a hidden size that is a multiple of 8"
    return _load(name)


def select(
    name: str, device: torch.device, dtype: torch.dtype, width: int | None = None
) -> Backend:
    """`auto` takes the first back end that works. One asked for by name never falls back."""
    check_choice("backend", name, ("auto", *NAMES))
    names = [*_PREFERRED.get(device.type, []), "torch"] if name == "auto" else [name]
    for candidate in names:
        if isinstance(found := find(candidate, device, dtype, width), Backend):
            on_gpu = name == "auto" and device.type == "cuda"
            route = routes.recorded(_card(device)[0], width) if on_gpu else None
            return _follow(route, found, device, dtype, width) if route else found
    raise InputError(f"backend={name!r} cannot run: {found}")


def _follow(
    route: routes.Route, first: Backend, device: torch.device, dtype: torch.dtype, width: int | None
) -> Backend:
    """`first`, unless `route` names something that can serve this call."""
    if route.tile and isinstance(find("triton-product", device, dtype, width), Backend):
        first = cast(Backend, _load("triton-product", route.tile))
    rows = find(route.rows, device, dtype)
    return replace(first, rows=rows.rows) if isinstance(rows, Backend) else first


def formulas(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """`select` for the objectives. torch.compile gets the PyTorch ones, which it can fuse."""
    return _TORCH if torch.compiler.is_compiling() else select(name, device, dtype)
