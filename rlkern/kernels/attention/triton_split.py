"""Attention for one decoding step, pipelined and split along the sequence.

A program serves one span of one row, for one key head with all of its query heads. A second kernel
merges a row's spans. They depend on the row's length alone, so its result does not depend on its
batch. There are no atomics, and no program waits for another.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring
from rlkern.kernels.attention.triton import dot
from rlkern.kernels.triton_launch import interpreted, launch
from rlkern.kernels.triton_math import softcap

_SHORTEST_SPAN = tl.constexpr(512)
_MOST_SPANS = tl.constexpr(16)  # so that one long row with 8 key heads fills an H100
_STRIDES = ["q_row", "q_head", "k_row", "k_head", "v_row", "v_head"]


@triton.jit
def _past(
    position: tl.tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many earlier tokens a query sees, and the length of their spans."""
    past = position
    if CHUNK:
        past = position % CHUNK
    if WINDOW:
        past = tl.minimum(past, WINDOW - 1)
    return past, tl.maximum(tl.cdiv(past, 64 * _MOST_SPANS) * 64, _SHORTEST_SPAN)


@triton.jit
def _scaled(dots: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    scores = dots * scale
    if CAPPED:
        squashed, _ = softcap(scores, 1.0 / cap, CAPPED)
        scores = cap * squashed
    return scores


@triton.jit(do_not_specialize=["width", "spans", "lines_ptr", "positions_ptr", *_STRIDES])
def _span_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    sinks_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor | None,
    q_row: int,
    q_head: int,
    k_row: int,
    k_head: int,
    v_row: int,
    v_head: int,
    width: int,
    spans: int,
    scale: float,
    cap: float,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    WIDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    head, span = program % KEY_HEADS, program // KEY_HEADS % spans
    row = (program // KEY_HEADS // spans).to(tl.int64)
    position = tl.load(positions_ptr + row).to(tl.int32)
    past, length = _past(position, WINDOW, CHUNK)
    if (span > 0) & (span * length >= past):
        return
    table_ptr += tl.load(lines_ptr + row) * width + position - past
    dtype = keys_ptr.dtype.element_ty
    d, g = tl.arange(0, DEPTH_BLOCK), tl.arange(0, GROUP_BLOCK)
    in_depth, in_group, heads = d < DEPTH, g < GROUP, head * GROUP + g
    real = in_group[:, None] & in_depth[None, :]
    q = tl.load(q_ptr + row * q_row + heads[:, None] * q_head + d[None, :], real, 0.0).to(dtype)

    # The new token starts the first span's softmax, so no program reads what was just stored.
    leads = span == 0
    k = tl.load(k_ptr + row * k_row + head * k_head + d, in_depth & leads, 0.0).to(dtype)
    v = tl.load(v_ptr + row * v_row + head * v_head + d, in_depth & leads, 0.0).to(dtype)
    newest = (tl.load(table_ptr + past).to(tl.int64) * KEY_HEADS + head) * DEPTH + d
    tl.store(keys_ptr + newest, k, in_depth & leads)
    tl.store(values_ptr + newest, v, in_depth & leads)
    top = _scaled(tl.sum(q.to(tl.float32) * k.to(tl.float32)[None, :], 1), scale, cap, CAPPED)
    top = tl.where(leads, top, float("-inf"))
    total = tl.zeros([GROUP_BLOCK], tl.float32) + leads.to(tl.float32)
    out = tl.zeros([GROUP_BLOCK, DEPTH_BLOCK], tl.float32) + v.to(tl.float32)[None, :]

    stop = tl.minimum(past, (span + 1) * length)
    # The keys' addresses are themselves loaded, so five stages keep two blocks in flight.
    for start in tl.range(span * length, stop, BLOCK, num_stages=5):
        t = start + tl.arange(0, BLOCK)
        seen = t < stop
        slots = tl.load(table_ptr + t, seen, 0).to(tl.int64)
        at = (slots[:, None] * KEY_HEADS + head) * DEPTH + d[None, :]
        wanted = seen[:, None] & in_depth[None, :]
        keys, values = tl.load(keys_ptr + at, wanted, 0.0), tl.load(values_ptr + at, wanted, 0.0)
        scores = _scaled(dot(q, tl.trans(keys), WIDEN), scale, cap, CAPPED)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(p, 1)
        out = out * decay[:, None] + dot(p.to(dtype), values, WIDEN)
        top = higher

    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + heads, in_group & leads, float("-inf")).to(tl.float32)
        higher = tl.maximum(top, sinks)
        decay = tl.exp(top - higher)
        out, total, top = out * decay[:, None], total * decay + tl.exp(sinks - higher), higher
    parts = (row * KEY_HEADS * GROUP + heads) * spans + span
    out = (out / total[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + parts[:, None] * DEPTH + d[None, :], out, real)
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + parts, top + tl.log(total), in_group)


@triton.jit(do_not_specialize=["spans", "positions_ptr"])
def _merge_kernel(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    spans: int,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    past, length = _past(tl.load(positions_ptr + program // HEADS).to(tl.int32), WINDOW, CHUNK)
    span, d = tl.arange(0, _MOST_SPANS), tl.arange(0, DEPTH_BLOCK)
    written, parts = (span == 0) | (span * length < past), program * spans + span
    log_totals = tl.load(log_totals_ptr + parts, written, float("-inf"))
    weights = tl.exp(log_totals - tl.max(log_totals, 0))
    wanted = written[:, None] & (d < DEPTH)[None, :]
    outs = tl.load(parts_ptr + parts[:, None] * DEPTH + d[None, :], wanted, 0.0)
    out = tl.sum(outs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + program * DEPTH + d, out.to(out_ptr.dtype.element_ty), d < DEPTH)


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scoring: Scoring
) -> Tensor:
    (count, heads, depth), key_heads, width = q.shape, k.shape[1], rows.table.shape[1]
    q, k, v = (new if new.stride(2) == 1 else new.contiguous() for new in (q, k, v))
    reach = min(width, scoring.window or width, scoring.chunk or width)
    spans = min(_MOST_SPANS.value, triton.cdiv(reach, _SHORTEST_SPAN.value))
    out = parts = cache.keys.new_empty(q.shape)
    log_totals = None
    if spans > 1:
        parts = q.new_empty(count, heads, spans, depth, dtype=float32)
        log_totals = q.new_empty(count, heads, spans, dtype=float32)
    depth_block = max(16, triton.next_power_of_2(depth))
    layer = {
        "DEPTH": depth,
        "DEPTH_BLOCK": depth_block,
        "WINDOW": scoring.window,
        "CHUNK": scoring.chunk,
    }
    launch(
        _span_kernel,
        count * spans * key_heads,
        *(q, k, v, *cache, *rows, scoring.sinks, parts, log_totals),
        *(stride for new in (q, k, v) for stride in new.stride()[:2]),
        *(width, spans, float(scoring.scale), float(scoring.softcap)),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        GROUP_BLOCK=max(16, triton.next_power_of_2(heads // key_heads)),
        BLOCK=max(16, min(64, 16384 // (depth_block * out.itemsize))),
        CAPPED=bool(scoring.softcap),
        WIDEN=interpreted(),
        **layer,
    )
    if spans > 1:
        inputs = (parts, log_totals, rows.positions, out, spans)
        launch(_merge_kernel, count * heads, *inputs, HEADS=heads, **layer)
    return out
