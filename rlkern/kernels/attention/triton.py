"""Attention for one decoding step: out = softmax(scale q K^T) V over a row's slots in the cache.

q is [rows, heads, D] and the pools are [slots, key heads, D]. A program serves one row and one key
head with all of its query heads, so each cached key and value is read once a row. This is
the kernel that has run on an H100. triton_split.py replaces it on a GPU where that passes a check.
"""

import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring, linear
from rlkern.kernels.triton_launch import interpreted, launch

__all__ = ["attend", "linear"]
NAME = "Triton"


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee")


@triton.jit(do_not_specialize=["width", "lines_ptr", "positions_ptr"])
def _attend_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    scale: float,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, head = program // KEY_HEADS, program % KEY_HEADS
    table_ptr += tl.load(lines_ptr + row) * width
    position = tl.load(positions_ptr + row).to(tl.int32)
    dtype = keys_ptr.dtype.element_ty
    d, g = tl.arange(0, DEPTH_BLOCK), tl.arange(0, GROUP_BLOCK)
    in_depth = d < DEPTH

    newest = (tl.load(table_ptr + position).to(tl.int64) * KEY_HEADS + head) * DEPTH + d
    k = tl.load(k_ptr + program * DEPTH + d, in_depth, 0.0).to(dtype)
    v = tl.load(v_ptr + program * DEPTH + d, in_depth, 0.0).to(dtype)
    tl.store(keys_ptr + newest, k, in_depth)
    tl.store(values_ptr + newest, v, in_depth)

    queries = (program * GROUP + g[:, None]) * DEPTH + d[None, :]
    real = (g[:, None] < GROUP) & in_depth[None, :]
    q = tl.load(q_ptr + queries, real, 0.0).to(dtype)
    # The new token starts the running softmax, so the loop never reads what was just stored.
    top = tl.sum(q.to(tl.float32) * k.to(tl.float32)[None, :], 1) * scale
    total = tl.full([GROUP_BLOCK], 1.0, tl.float32)
    out = tl.zeros([GROUP_BLOCK, DEPTH_BLOCK], tl.float32) + v.to(tl.float32)[None, :]
    start = 0
    while start < position:
        t = start + tl.arange(0, BLOCK)
        seen = t < position
        slots = tl.load(table_ptr + t, seen, 0).to(tl.int64)
        at = (slots[:, None] * KEY_HEADS + head) * DEPTH + d[None, :]
        wanted = seen[:, None] & in_depth[None, :]
        keys, values = tl.load(keys_ptr + at, wanted, 0.0), tl.load(values_ptr + at, wanted, 0.0)
        scores = tl.where(seen[None, :], dot(q, tl.trans(keys), WIDEN) * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(p, 1)
        out = out * decay[:, None] + dot(p.to(dtype), values, WIDEN)
        top = higher
        start += BLOCK
    tl.store(out_ptr + queries, (out / total[:, None]).to(dtype), real)


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scoring: Scoring
) -> Tensor:
    if scoring.window or scoring.chunk or scoring.softcap or scoring.sinks is not None:
        raise NotImplementedError("the unsplit attention kernel has no window, softcap or sinks")
    (count, heads, depth), key_heads = q.shape, k.shape[1]
    out, depth_block = cache.keys.new_empty(q.shape), max(16, triton.next_power_of_2(depth))
    launch(
        _attend_kernel,
        count * key_heads,
        *(q.contiguous(), k.contiguous(), v.contiguous(), *cache),
        *(rows.table, rows.lines, rows.positions, out, rows.table.shape[1], scoring.scale),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        DEPTH=depth,
        GROUP_BLOCK=max(16, triton.next_power_of_2(heads // key_heads)),
        DEPTH_BLOCK=depth_block,
        BLOCK=max(16, min(64, 16384 // (depth_block * out.itemsize))),
        WIDEN=interpreted(),
    )
    return out
