"""The LM head: matmuls with its weight, and passes over rows of logits. See `contract`."""

from functools import cache
from importlib import import_module

import torch

from rlkern.kernels import backends
from rlkern.kernels.head import reference, routes
from rlkern.kernels.head.contract import HeadKernel, RowKernels, Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.library import LibraryHead
from rlkern.kernels.head.native import NativeKernels
from rlkern.kernels.head.sharded import Shard, ShardedHead
from rlkern.options import InputError


@cache
def _row_kernels(name: str) -> RowKernels:
    if name not in backends.TRITON:
        return reference if name == "torch" else NativeKernels(name)
    from rlkern.kernels.head import triton_rows

    return triton_rows


def select_rows(backend: str, device: torch.device, dtype: torch.dtype) -> RowKernels:
    """The row kernels alone, for logits that already exist."""
    return _row_kernels(routes.choose(backend, device, dtype).rows)


def select(
    backend: str,
    inputs: Inputs,
    dtype: torch.dtype,
    transform: Transform,
    shard: Shard | None,
    summaries: tuple[str, ...] | None,
) -> HeadKernel:
    """`summaries` need logits, so they rule out the Triton matmul.

    An empty tuple does too, unlike None: it gives a reference model its policy's arithmetic.
    """
    shape = routes.Shape.of(inputs, dtype, transform)
    route = routes.choose(backend, inputs.hidden.device, dtype, shape)
    rows = _row_kernels(route.rows)
    if route.tile and not shard and summaries is None:
        from rlkern.kernels.head.fused import FusedHead

        kernel: LibraryHead = FusedHead(inputs, transform, rows, route.tile)
    elif backend == "triton-product":
        raise InputError(f"backend={backend!r} cannot serve a sharded head or DPO's logs")
    elif shard:
        return ShardedHead(inputs, dtype, transform, rows, shard)
    else:
        kernel = LibraryHead(inputs, dtype, transform, rows, summaries or ())
    if route.tokens:
        kernel.token_kernels = import_module("rlkern.kernels.head.triton_tokens")
    return kernel
