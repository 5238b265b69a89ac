"""The LM head: matmuls with its weight, and passes over rows of logits. See `contract`."""

from functools import cache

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
    rows, tile, _ = routes.choose(backend, inputs.hidden.device, dtype, shape)
    if tile and not shard and summaries is None:
        from rlkern.kernels.head.fused import FusedHead

        return FusedHead(inputs, transform, _row_kernels(rows), tile)
    if backend == "triton-product":
        raise InputError(f"backend={backend!r} cannot serve a sharded head or DPO's logs")
    if shard:
        return ShardedHead(inputs, dtype, transform, _row_kernels(rows), shard)
    return LibraryHead(inputs, dtype, transform, _row_kernels(rows), summaries or ())
