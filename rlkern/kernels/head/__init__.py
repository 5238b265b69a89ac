"""The head's kernels: matmuls with the weight, and passes over rows of logits."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.kernels import backends
from rlkern.kernels.head import matmuls, reference, routes
from rlkern.kernels.head.contract import RowKernels, Tile
from rlkern.kernels.head.native import NativeKernels
from rlkern.options import InputError


class Backend(NamedTuple):
    rows: RowKernels
    product: Callable[..., Tensor] | None = None
    scale_into: Callable[[Tensor, Tensor, Tensor], Tensor] = matmuls.scale_into


@cache
def _load(name: str, tile: Tile = routes.DEFAULT_TILE) -> Backend:
    if name not in backends.TRITON:
        return Backend(reference if name == "torch" else NativeKernels(name))
    from rlkern.kernels.head import triton_matmul, triton_rows, triton_scaling

    fused = partial(triton_matmul.score, tile=tile) if name == "triton-product" else None
    return Backend(triton_rows, fused, triton_scaling.scale_into)


def select(
    backend: str, device: torch.device, dtype: torch.dtype, width: int | None = None
) -> Backend:
    name = backends.choose(backend, device, dtype)
    fusable = not width or (dtype == torch.bfloat16 and width % 8 == 0)
    if name == "triton-product" and not fusable:
        reason = "it needs bfloat16 and a hidden size that is a multiple of 8"
        raise InputError(f"backend={name!r} cannot run: {reason}")
    found, on_gpu = _load(name), backend == "auto" and device.type == "cuda"
    if route := routes.recorded(backends.card(device)[0], width) if on_gpu else None:
        if route.tile and fusable and name == "triton":
            found = _load("triton-product", route.tile)
        if not backends.obstacle(route.rows, device, dtype):
            found = found._replace(rows=_load(route.rows).rows)
    return found
