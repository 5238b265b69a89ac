"""The row kernels of `rlkern.kernels.head.contract`, a program per row of V logits.

    score         log p(y) = -log1p(sum E), E = exp(u - u[y]) off the target     reads V
    exponentiate  the same arithmetic, with E written in place                   reads, writes V
    gradient      du = g (onehot - p) - h p (log p + entropy)                    reads, writes V

A block that would overflow stops the sweep before it is written. The row then shifts by its
maximum: what was written is rescaled, and the sweep goes on. Exponents are in bits.

Without `picked`, `score` streams logits that have no softcap: loads are aligned wherever a row
starts, and each thread shifts by its own running maximum, so threads meet only at the row's end.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from rlkern.kernels.head.contract import Transform, row_layout
from rlkern.kernels.triton_launch import REGISTERS, launch
from rlkern.kernels.triton_math import LN2, LOG2E, expm1, log1p, softcap

FLOOR = tl.constexpr(-1000.0)  # exp2 of this is 0, and it stays finite in products
GAP = tl.constexpr(44.0)
TILE = {"BLOCK": 4096, "num_warps": 8, "maxnreg": REGISTERS}


@triton.jit
def block_columns(block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    # Eight adjacent columns belong to one thread, so a sum along them needs no communication.
    return block * BLOCK + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def load_block(
    row: tl.tensor, block: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = block_columns(block, BLOCK)
    # With an odd vocabulary, a mask on every block would rule out 128-bit loads.
    if (block + 1) * BLOCK <= vocab:
        values = tl.load(row + columns)
    else:
        values = tl.load(row + columns, mask=columns < vocab, other=float("-inf"))
    return values.to(tl.float32)


@triton.jit
def store_block(
    row: tl.tensor, block: tl.tensor, vocab: tl.tensor, values: tl.tensor, BLOCK: tl.constexpr
) -> None:
    columns = block_columns(block, BLOCK)
    if (block + 1) * BLOCK <= vocab:
        tl.store(row + columns, values)
    else:
        tl.store(row + columns, values, mask=columns < vocab)


@triton.jit
def _clear(row: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = 0
    while block * BLOCK < vocab:
        store_block(row, block, vocab, tl.zeros((BLOCK // 8, 8), tl.float32), BLOCK)
        block += 1


@triton.jit
def bits(level: tl.tensor, shift: tl.tensor, outer: tl.tensor) -> tl.tensor:
    exponent = (level - shift) * (outer * LOG2E)
    return tl.where(exponent < FLOOR, FLOOR, exponent)  # not `maximum`, which drops NaN


@triton.jit
def _sweep(
    row: tl.tensor,
    block: tl.tensor,
    vocab: tl.tensor,
    target: tl.tensor,
    shift: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    CAPPED: tl.constexpr,
    STORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the block that it stopped at, and the sums of E and of E log2 E before it."""
    rest = tl.zeros((BLOCK // 8,), tl.float32)
    weighted = tl.zeros((BLOCK // 8,), tl.float32)
    end = tl.cdiv(vocab, BLOCK)
    while block < end:
        columns = block_columns(block, BLOCK)
        level, slope = softcap(load_block(row, block, vocab, BLOCK), inner, CAPPED)
        counted = (columns < vocab) & (columns != target)
        exponent = tl.where(counted, bits(level, shift, outer), FLOOR)
        if tl.max(tl.max(exponent, 1), 0) > GAP:
            end = block
        else:
            e = tl.exp2(exponent)
            rest += tl.sum(e, 1)
            weighted += tl.sum(e * exponent, 1)
            if STORE:
                store_block(row, block, vocab, e * slope, BLOCK)
            block += 1
    return block, tl.sum(rest, 0), tl.sum(weighted, 0)


@triton.jit
def finish(
    rest: tl.tensor, weighted: tl.tensor, gap: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Log-prob, entropy, total and mean, from the sums and the target's own exponent in nats."""
    at_target = tl.exp(gap)
    total = rest + at_target
    log_total = tl.where(gap == 0, log1p(rest), tl.log(total))
    mean = (weighted * LN2 + at_target * tl.maximum(gap, FLOOR)) / total
    return gap - log_total, tl.where(log_total < mean, 0.0, log_total - mean), total, mean


@triton.jit
def store_target(at: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Returns the factor by which rounding changed `value`, which is negative."""
    rounded = value.to(at.dtype.element_ty)
    tl.store(at, rounded)
    return tl.where(value < -1e-30, rounded.to(tl.float32) / value, 1.0)


@triton.jit
def store_stats(
    at: tl.tensor,
    logprob: tl.tensor,
    entropy: tl.tensor,
    shift: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
) -> None:
    tl.store(at, logprob)
    tl.store(at + 1, entropy)
    tl.store(at + 2, shift)
    tl.store(at + 3, total)
    tl.store(at + 4, mean)


@triton.jit
def _stream(
    row: tl.tensor, ids: tl.tuple, outer: tl.tensor, stats: tl.tensor, BLOCK: tl.constexpr
) -> None:
    first, target, end = ids  # counted from `row`, the aligned address before the first logit
    level = tl.load(row + target).to(tl.float32)
    rest, weighted = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    tops, block = rest + tl.maximum(level, -1e30), 0
    while block * BLOCK < end:
        columns = block_columns(block, BLOCK)
        if (block * BLOCK < first) | (block == target // BLOCK) | (block == end // BLOCK):
            counted = (columns >= first) & (columns < end) & (columns != target)
            values = tl.load(row + columns, counted, float("-inf")).to(tl.float32)
        else:
            values = tl.load(row + columns).to(tl.float32)
        higher = tl.maximum(tops, tl.max(values, 1))
        drop, exponent = bits(tops, higher, outer), (values - higher[:, None]) * (outer * LOG2E)
        exponent = tl.maximum(exponent, FLOOR, tl.PropagateNan.ALL)
        e, kept = tl.exp2(exponent), tl.exp2(drop)
        weighted = (weighted + drop * rest) * kept + tl.sum(e * exponent, 1)
        rest, tops, block = rest * kept + tl.sum(e, 1), higher, block + 1
    shift = tl.max(tops, 0)
    drop = bits(tops, shift, outer)
    sums = tl.sum(rest * tl.exp2(drop), 0), tl.sum((weighted + drop * rest) * tl.exp2(drop), 0)
    logprob, entropy, total, mean = finish(sums[0], sums[1], (level - shift) * outer)
    store_stats(stats, logprob, entropy, shift, total, mean)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["targets", "picked"])
def score_kernel(
    logits: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    targets: tl.tensor,
    picked: tl.tensor,
    stats: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    CAPPED: tl.constexpr,
    STORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index // length * batch_stride + index % length * row_stride
    wide_target = tl.load(targets + index)
    if (wide_target < 0) | (wide_target >= vocab):
        if STORE:
            _clear(row, vocab, BLOCK)
        store_stats(stats + index * 5, 0.0, 0.0, 0.0, 1.0, 0.0)
    elif picked is None:
        start = index // length * batch_stride + index % length * row_stride
        skipped = (start % 8).to(tl.int32)
        ids = skipped, skipped + wide_target.to(tl.int32), skipped + vocab
        _stream(logits + start // 8 * 8, ids, outer, stats + index * 5, BLOCK)
    else:
        target = wide_target.to(tl.int32)
        first = tl.zeros((), tl.int32)
        level, slope = softcap(tl.load(picked + index), inner, CAPPED)
        shift = tl.maximum(level, -1e30)
        stop, rest, weighted = _sweep(
            row, first, vocab, target, shift, inner, outer, CAPPED, STORE, BLOCK
        )
        if stop * BLOCK < vocab:
            tops = tl.full((BLOCK // 8,), float("-inf"), tl.float32)
            block = stop
            while block * BLOCK < vocab:
                tops = tl.maximum(tops, tl.max(load_block(row, block, vocab, BLOCK), 1))
                block += 1
            top, _top_slope = softcap(tl.max(tops, 0), inner, CAPPED)
            drop = bits(shift, top, outer)
            # Applied twice, since the whole factor can underflow where its product with E does not.
            half = tl.exp2(drop / 2)
            if STORE:
                tl.debug_barrier()
                block = first
                while block < stop:
                    store_block(
                        row, block, vocab, load_block(row, block, vocab, BLOCK) * half * half, BLOCK
                    )
                    block += 1
            shift = top
            stop, later_rest, later_weighted = _sweep(
                row, stop, vocab, target, shift, inner, outer, CAPPED, STORE, BLOCK
            )
            weighted = (weighted + drop * rest) * half * half + later_weighted
            rest = rest * half * half + later_rest
        logprob, entropy, total, mean = finish(rest, weighted, (level - shift) * outer)
        if STORE:
            tl.debug_barrier()  # another thread has written the target's column
            total *= store_target(row + target, -rest * slope)
        elif mean > 64 * entropy:
            # The entropy is a small difference of large terms. About the log-sum-exp it is not.
            shift += tl.log(total) / outer
            stop, rest, weighted = _sweep(
                row, first, vocab, target, shift, inner, outer, CAPPED, False, BLOCK
            )
            _logprob, entropy, total, mean = finish(rest, weighted, (level - shift) * outer)
        store_stats(stats + index * 5, logprob, entropy, shift, total, mean)


@triton.jit(
    do_not_specialize=["length"],
    do_not_specialize_on_alignment=["targets", "picked", "logprob_grad", "entropy_grad"],
)
def gradient_kernel(
    logits: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    vocab: tl.tensor,
    targets: tl.tensor,
    picked: tl.tensor,
    stats: tl.tensor,
    logprob_grad: tl.tensor,
    entropy_grad: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    gain: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index // length * batch_stride + index % length * row_stride
    out_row = out + index * out_stride
    target = tl.load(targets + index)
    if (target < 0) | (target >= vocab):
        _clear(out_row, vocab, BLOCK)
    else:
        at = stats + index * 5
        logprob, shift, total, mean = tl.load(at), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)
        g, h = tl.load(logprob_grad + index) * gain, tl.load(entropy_grad + index) * gain
        constant, linear = (h * mean - g) / total, -h * LN2 / total
        target_level, target_slope = softcap(tl.load(picked + index), inner, CAPPED)
        gap = bits(target_level, shift, outer) * LN2
        at_target = target_slope * (-g * expm1(logprob) - h * tl.exp(logprob) * (gap - mean))
        block = 0
        while block * BLOCK < vocab:
            level, slope = softcap(load_block(row, block, vocab, BLOCK), inner, CAPPED)
            exponent = bits(level, shift, outer)
            grad = tl.exp2(exponent) * (constant + linear * exponent) * slope
            grad = tl.where(block_columns(block, BLOCK) == target.to(tl.int32), at_target, grad)
            store_block(out_row, block, vocab, grad, BLOCK)
            block += 1


def score(
    logits: Tensor,
    targets: Tensor,
    picked: Tensor | None,
    transform: Transform,
    *,
    exponentiate: bool = False,
) -> Tensor:
    stats = logits.new_empty(len(targets), 5, dtype=float32)
    rows = (logits, *row_layout(logits), logits.shape[-1], targets, picked, stats)
    options = {"CAPPED": bool(transform.inner), "STORE": exponentiate, **TILE}
    options |= {"maxnreg": 64} if picked is None else {}  # so that four programs load at once
    launch(score_kernel, len(targets), *rows, *transform, **options)
    return stats


def gradient(
    logits: Tensor,
    targets: Tensor,
    picked: Tensor,
    transform: Transform,
    stats: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor,
    out: Tensor,
) -> None:
    rows = (logits, *row_layout(logits), logits.shape[-1], targets, picked, stats)
    grads = (logprob_grad.contiguous(), entropy_grad.contiguous(), out, out.stride(0))
    options = {"CAPPED": bool(transform.inner), **TILE}
    launch(gradient_kernel, len(targets), *rows, *grads, *transform, transform.gain, **options)
