"""The head's matmul with the target shift as its epilogue: X [n, H] and W [V, H], both bf16.

    E = exp(u - u[y]) off the target,  u = transform(X W^T + b)

The target's logit is known beforehand, so a tile needs nothing from its neighbours. E goes from
the fp32 accumulator to memory as bf16: no logit is rounded, and nothing reads the n x V matrix
again before the backward matmuls. Each tile also leaves three partial results a row, which a
small second kernel sums. A row that overflowed is shifted by its maximum, and both kernels run
again with no host sync; the tiles that hold no such row return at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlkern.kernels.head.contract import Form, Transform
from rlkern.kernels.head.routes import DEFAULT_TILE, Tile
from rlkern.kernels.head.triton_persistent import halves, launch_persistent
from rlkern.kernels.head.triton_rows import FLOOR, bits, finish, store_stats, store_target
from rlkern.kernels.triton_launch import interpreted, launch
from rlkern.kernels.triton_math import LOG2E, softcap

GAP = tl.constexpr(64.0)  # bits; larger than the row kernel's, because a second run costs more
GROUP = tl.constexpr(16)  # row tiles that run side by side, and so share a tile of W in L2
REPEATS = tl.constexpr(16)  # tiles for each program of the second run


@triton.jit
def _accumulate(
    hidden: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    UPCAST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((BM, BN), tl.float32)
    if not DESCRIPTORS:
        # Rows past the end read the last one again, so that no load needs a row mask.
        depth = tl.arange(0, BK)[None, :]
        x_at = hidden + tl.minimum(row + tl.arange(0, BM), count - 1).to(tl.int64)[:, None] * WIDTH
        w_at = (
            weight + tl.minimum(column + tl.arange(0, BN), vocab - 1).to(tl.int64)[:, None] * WIDTH
        )
    for k in range(0, WIDTH, BK):
        if DESCRIPTORS:
            x, w = hidden.load([row, k]), weight.load([column, k])
        elif WIDTH % BK == 0:
            x, w = tl.load(x_at + k + depth), tl.load(w_at + k + depth)
        else:
            x = tl.load(x_at + k + depth, mask=k + depth < WIDTH, other=0.0)
            w = tl.load(w_at + k + depth, mask=k + depth < WIDTH, other=0.0)
        if UPCAST:
            x, w = x.to(tl.float32), w.to(tl.float32)
        total = tl.dot(x, tl.trans(w), total)
    return total


@triton.jit
def _exponentiate(
    logits: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    head: tl.tuple,
    CAPPED: tl.constexpr,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Stores the columns from `first` on, and returns their three partial results a row."""
    targets, bias, shifts, out, out_stride, count, vocab, inner, outer = head
    columns, inside = first + tl.arange(0, logits.shape[1]), rows < count
    if bias is not None:
        logits += tl.load(bias + columns, mask=columns < vocab, other=0.0).to(tl.float32)[None, :]
    # The bound is the padded stride, not `vocab`, so that an odd vocabulary keeps wide stores.
    out_at = out + rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    stored = inside[:, None] & (columns < out_stride)[None, :]
    if FORM == "logits":
        tl.store(out_at, logits, mask=stored)

    target = tl.load(targets + rows, mask=inside, other=-1).to(tl.int32)
    end = tl.where(target < 0, 0, vocab)
    level, _slope = softcap(logits, inner, CAPPED)
    counted = (columns[None, :] < end[:, None]) & (columns[None, :] != target[:, None])
    level = tl.where(counted, level, float("-inf"))
    exponent = bits(level, tl.load(shifts + rows, mask=inside, other=0.0)[:, None], outer)
    e = tl.exp2(exponent)
    partial = tl.sum(e, 1), tl.sum(e * exponent, 1), tl.max(level, 1)
    if FORM == "factored":
        if CAPPED:  # from the level, since keeping the slope alive would spill registers
            e *= tl.maximum(1.0 - level * level, 0.0)
        tl.store(out_at, e, mask=stored)
    return partial


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["targets"])
def matmul_kernel(
    targets: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shifts: tl.tensor,
    again: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    FORM: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    UPCAST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    head = (targets, bias, shifts, out, out_stride, count, vocab, inner, outer)
    tiles, program = tl.cdiv(vocab, BN), tl.program_id(0)
    # The second run has few programs with many tiles each, since nearly always they return at once.
    STEPS: tl.constexpr = 1 if again is None else REPEATS
    spans = tl.cdiv(tiles, STEPS)
    first, within = program // (GROUP * spans) * GROUP, program % (GROUP * spans)
    height = tl.minimum(tl.cdiv(count, BM) - first, GROUP)
    row = (first + within % height) * BM
    if again is not None:
        asked = row + tl.arange(0, BM)
        if tl.max(tl.load(again + asked, mask=asked < count, other=0), 0) == 0:
            return
    for step in tl.range(STEPS, num_stages=1, disable_licm=True):
        tile = within // height * STEPS + step
        if tile < tiles:
            column, rows = tile * BN, row + tl.arange(0, BM)
            logits = _accumulate(
                hidden, weight, row, column, count, vocab, WIDTH, DESCRIPTORS, UPCAST, BM, BN, BK
            )
            # A quarter at a time, since the accumulator leaves few registers for temporaries.
            left, right = halves(logits)
            parts = halves(left) + halves(right)
            rest, weighted = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)
            top = tl.full((BM,), float("-inf"), tl.float32)
            for i in tl.static_range(4):
                sums = _exponentiate(parts[i], rows, column + i * (BN // 4), head, CAPPED, FORM)
                rest, weighted, top = rest + sums[0], weighted + sums[1], tl.maximum(top, sums[2])
            at = partials + rows.to(tl.int64) * 3 * tiles + tile
            tl.store(at, rest, mask=rows < count)
            tl.store(at + tiles, weighted, mask=rows < count)
            tl.store(at + 2 * tiles, top, mask=rows < count)


@triton.jit(do_not_specialize_on_alignment=["targets"])
def totals_kernel(
    targets: tl.tensor,
    picked: tl.tensor,
    levels: tl.tensor,
    shifts: tl.tensor,
    again: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    vocab: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    CAPPED: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    rest, weighted, top = 0.0, 0.0, float("-inf")
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, BLOCK)
        at, inside = partials + index * 3 * tiles + tile, tile < tiles
        rest += tl.sum(tl.load(at, mask=inside, other=0.0), 0)
        weighted += tl.sum(tl.load(at + tiles, mask=inside, other=0.0), 0)
        tops = tl.load(at + 2 * tiles, mask=inside, other=float("-inf"))
        top = tl.maximum(top, tl.max(tops, 0))
        start += BLOCK
    target, shift = tl.load(targets + index), tl.load(shifts + index)
    overflowed = tl.maximum((top - shift) * (outer * LOG2E), FLOOR) > GAP
    tl.debug_barrier()  # every thread has read the shift
    tl.store(again + index, overflowed.to(tl.int32))
    tl.store(shifts + index, tl.where(overflowed, top, shift))
    if (target < 0) | (target >= vocab):
        store_stats(stats + index * 5, 0.0, 0.0, 0.0, 1.0, 0.0)
    else:
        logprob, entropy, total, mean = finish(
            rest, weighted, (tl.load(levels + index) - shift) * outer
        )
        if FORM == "factored":
            _level, slope = softcap(tl.load(picked + index), inner, CAPPED)
            total *= store_target(out + index * out_stride + target, -rest * slope)
        store_stats(stats + index * 5, logprob, entropy, shift, total, mean)


def uses_descriptors(device: torch.device) -> bool:
    """Tensor descriptors drive Hopper's copy engine. Before Hopper, plain pointers are faster."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (9, 0)


def score(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    picked: Tensor,
    transform: Transform,
    out: Tensor,
    form: Form,
    tile: Tile,
) -> Tensor:
    """`matmuls.project` and `RowKernels.score` in one. Rows of `out` are padded to 64 columns.

    The inputs are contiguous and 16-byte aligned, and H is a multiple of 8. `out` is bf16 for
    the factored form, and may be fp16 for logits.
    """
    (count, width), vocab = hidden.shape, len(weight)
    first_tile, tile = tile, DEFAULT_TILE if tile.persistent else tile
    tiles = triton.cdiv(vocab, tile.columns)
    levels = transform.level(picked)
    shifts, again = levels.clamp(min=-1e30), torch.empty_like(targets, dtype=torch.int32)
    partials, stats = picked.new_empty(count, 3, tiles), picked.new_empty(count, 5)
    descriptors = uses_descriptors(hidden.device)
    operands = [
        TensorDescriptor.from_tensor(tensor, [size, tile.depth]) if descriptors else tensor
        for tensor, size in ((hidden, tile.rows), (weight, tile.columns))
    ]
    shared = {"CAPPED": bool(transform.inner), "FORM": form}

    def multiply(only: Tensor | None) -> None:
        launch(
            matmul_kernel,
            triton.cdiv(count, tile.rows)
            * triton.cdiv(tiles, 1 if only is None else REPEATS.value),
            *(targets, *operands, bias, shifts, only, out, out.stride(0), partials),
            *(count, vocab, *transform),
            WIDTH=width,
            DESCRIPTORS=descriptors,
            UPCAST=interpreted(),
            BM=tile.rows,
            BN=tile.columns,
            BK=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **shared,
        )

    for only in (None, again):
        if only is None and first_tile.persistent:
            operation = (hidden, weight, bias, targets, shifts, partials)
            launch_persistent(*operation, transform, out, form, first_tile)
        else:
            multiply(only)
        launch(
            totals_kernel,
            count,
            *(targets, picked, levels, shifts, again, partials, tiles, stats),
            *(out, out.stride(0), vocab, *transform),
            BLOCK=1024,
            **shared,
        )
    return stats
