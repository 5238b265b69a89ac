"""Matmuls with a few gathered rows, for a softmax over each token's K supported ids.

    dots      out[n, k] = X[n] . W[ids[n, k]]                       reads N K H values of W
    bag_sums  out[b] = sum of c[j] * source[index[j]], j in bag b   reads H values an entry

A program adds its bag in order and nothing is atomic, so results are the same on every run.
Negative ids are skipped.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.triton_launch import launch


@triton.jit(do_not_specialize=["size"])
def dots_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    parts = tl.cdiv(size, ENTRIES)
    row = (tl.program_id(0) // parts).to(tl.int64)
    entries = tl.program_id(0) % parts * ENTRIES + tl.arange(0, ENTRIES)
    chosen = tl.load(ids + row * size + entries, mask=entries < size, other=-1)[:, None]
    total = tl.zeros((ENTRIES, BLOCK), tl.float32)
    block = 0
    while block * BLOCK < width:
        at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        x = tl.load(hidden + row * width + at, mask=at < width, other=0.0)
        w = tl.load(weight + chosen * width + at, mask=(chosen >= 0) & (at < width), other=0.0)
        total += x.to(tl.float32) * w.to(tl.float32)
        block += 1
    tl.store(out + row * size + entries, tl.sum(total, 1), mask=entries < size)


@triton.jit
def bags_kernel(
    source: tl.tensor,
    index: tl.tensor,
    coefficients: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    parts = tl.cdiv(width, BLOCK)
    bag = (tl.program_id(0) // parts).to(tl.int64)
    at = tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    start, stop = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    total = tl.zeros((ENTRIES, BLOCK), tl.float32)
    while start < stop:
        entries = start + tl.arange(0, ENTRIES)
        rows = tl.load(index + entries, mask=entries < stop, other=-1)[:, None]
        scale = tl.load(coefficients + entries, mask=entries < stop, other=0.0)[:, None]
        wanted = (rows >= 0) & (scale != 0) & (at < width)[None, :]
        values = tl.load(source + rows * width + at[None, :], mask=wanted, other=0.0)
        total += scale * values.to(tl.float32)
        start += ENTRIES
    tl.store(out + bag * width + at, tl.sum(total, 0), mask=at < width)


def dots(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    out, (count, size) = torch.empty_like(ids, dtype=torch.float32), ids.shape
    arguments = (hidden.contiguous(), weight.contiguous(), ids, out, size, hidden.shape[1])
    launch(dots_kernel, count * triton.cdiv(size, 16), *arguments, ENTRIES=16, BLOCK=256)
    return out


def bag_sums(
    source: Tensor, index: Tensor, coefficients: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Tensor:
    bags, width = len(offsets) - 1, source.shape[1]
    out = source.new_empty(bags, width, dtype=dtype)
    arguments = (source.contiguous(), index, coefficients, offsets, out, width)
    launch(bags_kernel, bags * triton.cdiv(width, 1024), *arguments, ENTRIES=8, BLOCK=1024)
    return out
