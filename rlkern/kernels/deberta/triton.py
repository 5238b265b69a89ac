"""The kernels of the packed DeBERTa encoder; `rlkern.kernels.deberta.reference` gives the formulas.

Attention runs a program per head and block of 32 queries, with an online softmax over blocks of
keys. A 32 x 32 block spans 63 distances, so each position term is one matmul with that window
of its table and a gather. Nothing of size L x L is stored. `wide` takes blocks of 64, and rounds
the position terms to fp16. The norm reads 6 bytes and writes 6 bytes a value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.deberta.reference import TILE, Norm, Packing, Positions
from rlkern.kernels.triton_launch import interpreted, launch
from rlkern.kernels.triton_math import LOG2E


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, UPCAST: tl.constexpr) -> tl.tensor:
    if UPCAST:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="tf32x3")  # plain TF32 would cut fp32 inputs to 10 bits


@triton.jit
def _rows(
    start: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    DEPTH: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tensor:
    depth = tl.arange(0, BD)[None, :]
    mask = wanted[:, None] & (depth < DEPTH)
    return tl.load(start + rows[:, None] * stride + depth, mask=mask, other=0.0)


@triton.jit
def _pick(dots: tl.tensor, row: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """dots[row, j - i + B - 1] at each (i, j). A flat gather uses shared memory, not shuffles."""
    # Eight columns of each row lie together, so a warp's accesses fall in different banks.
    flat = dots.to(tl.float16).reshape(B, B // 4, 8).permute(1, 0, 2).reshape(2 * B * B)
    i, j = tl.arange(0, B)[:, None], tl.arange(0, B)[None, :]
    # In this form a thread's addresses differ by constants, and so need few registers.
    fine, coarse = (j & 7) - (i & 7) + B - 1, (j >> 3).to(tl.int64) - (i >> 3)
    at = ((fine >> 3) * 8 * B + (fine & 7)).to(tl.int64) + coarse * 8 * B + row.to(tl.int64) * 8
    return tl.gather(flat, at.reshape(B * B), 0).reshape(B, B).to(tl.float32)


@triton.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    position_keys: tl.tensor,
    position_queries: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    REACH: tl.constexpr,
    UPCAST: tl.constexpr,
    BD: tl.constexpr,
    B: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, part = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    if B > TILE:  # every other tile takes the next one's queries too
        tile, skipped = tiles + part * 5, 0
        first = tl.load(tile + 2).to(tl.int32)
        queries = tl.where(first % B == 0, tl.load(tile + 4).to(tl.int32) - first, 0)
    else:
        tile, skipped = tiles + part // (TILE // B) * 5, part % (TILE // B) * B
        queries = tl.load(tile + 1) - skipped
    if queries <= 0:
        return
    q_start, offset = tl.load(tile) + skipped, (tl.load(tile + 2) + skipped).to(tl.int32)
    k_start, length = tl.load(tile + 3), tl.load(tile + 4).to(tl.int32)
    lane, window = tl.arange(0, B), tl.arange(0, 2 * B)
    query = _rows(q + q_start * q_stride + head * DEPTH, lane, q_stride, lane < queries, DEPTH, BD)
    k_at, table = k_start * k_stride + head * DEPTH, head * (2 * REACH + 1) * DEPTH
    step = lane[None, :] - lane[:, None] + B - 1  # of j - i within the window

    top = tl.full((B,), float("-inf"), tl.float32)
    total = tl.zeros((B,), tl.float32)
    weighted = tl.zeros((B, BD), tl.float32)
    start = 0
    while start < length:
        keys = start + lane
        key = _rows(k + k_at, keys, k_stride, keys < length, DEPTH, BD)
        distance = start - offset - (B - 1) + window
        near = (tl.abs(distance) <= REACH) | (B > TILE and REACH % B == 0)  # then always true
        to_key = _rows(position_keys + table, REACH + distance, DEPTH, near, DEPTH, BD)
        dots = _dot(query, tl.trans(to_key), UPCAST)
        scores = _pick(dots, lane[:, None], B) if B > TILE else tl.gather(dots, step, 1)
        to_query = _rows(position_queries + table, REACH - distance, DEPTH, near, DEPTH, BD)
        if B > TILE:
            scores += _pick(_dot(key, tl.trans(to_query), UPCAST), lane[None, :], B)
        elif key.dtype == tl.float32:  # the taller operand on the left would spill registers
            scores += tl.gather(tl.trans(_dot(key, tl.trans(to_query), UPCAST)), step, 0)
        else:
            scores += tl.gather(_dot(to_query, tl.trans(key), UPCAST), step, 0)
        scores += _dot(query, tl.trans(key), UPCAST)
        scores = tl.where((keys < length)[None, :], scores * LOG2E, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        probs, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        value = _rows(v + k_at, keys, k_stride, keys < length, DEPTH, BD)
        weighted = weighted * kept[:, None] + _dot(probs.to(value.dtype), value, UPCAST)
        total, top = total * kept + tl.sum(probs, 1), new_top
        start += B
    depth = tl.arange(0, BD)[None, :]
    at = out + ((q_start + lane[:, None]) * HEADS + head) * DEPTH + depth
    tl.store(at, weighted / total[:, None], mask=(lane < queries)[:, None] & (depth < DEPTH))


@triton.jit
def norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(residual + at, mask=inside, other=0.0)
    x += tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    x /= tl.sqrt(tl.sum(x * x, 0) / WIDTH + epsilon)
    x = x * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(out + at, x, mask=inside)
    tl.store(update + at, x, mask=inside)


def add_norm(residual: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    out, (count, width) = torch.empty_like(residual), residual.shape
    arguments = (residual, update, norm.weight, norm.bias, out, float(norm.epsilon))
    launch(norm_kernel, count, *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))
    return out, update


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Positions,
    packing: Packing,
    *,
    first_only: bool,
    wide: bool = False,
) -> Tensor:
    out, (_, heads, depth) = torch.empty_like(q, memory_format=torch.contiguous_format), q.shape
    tiles = packing.first_tiles if first_only else packing.tiles
    block = TILE // 2 if q.dtype == torch.float32 or depth > 64 else TILE  # or registers spill
    block = 2 * TILE if wide and not first_only else block
    arguments = (q, k, v, *positions, tiles, out, q.stride(0), k.stride(0))
    sizes = {"HEADS": heads, "DEPTH": depth, "REACH": positions.keys.shape[1] // 2}
    blocks = {"BD": max(16, triton.next_power_of_2(depth)), "B": block, "TILE": TILE}
    options = {"UPCAST": interpreted(), "num_warps": 8 if q.dtype == torch.float32 else 4}
    programs = len(tiles) * max(1, TILE // block) * heads
    launch(attention_kernel, programs, *arguments, **sizes, **blocks, **options)
    return out
