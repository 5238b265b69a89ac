"""All that a token-level loss does with a number a token, in two kernels of one program each.

    order      checks and counts the tokens, and puts those with a gradient first
    objective  a chunk's log-probs, derivatives, and share of the loss and of each metric

One program needs no atomics, and sums in a fixed order. It is enough for a few values a token,
beside matmuls that do H x V products for each. Per-token tensors are flat. One with a value a row
is read at position // its span, which is the row's length.
"""

import triton
import triton.language as tl

from rlkern.kernels.losses.triton_policy import clipped_terms

BLOCK = tl.constexpr(1024)
IGNORED = tl.constexpr(-100)
SUMS = ("loss", "entropy", "kl", *(f"clip_ratio/{side}_mean" for side in ("low", "high", "region")))


@triton.jit
def _classify(at: tl.tensor, batch: tl.tuple) -> tuple[tl.tensor, ...]:
    """The targets, and 1 where a token is scored, has a gradient, and is bad input."""
    targets, mask, advantages, span, total, vocab = batch
    target = tl.load(targets + at, at < total, IGNORED)
    kept = (at < total if mask is None else tl.load(mask + at, at < total, 0)).to(tl.float32)
    scored = (target != IGNORED) & (kept != 0)
    live = scored
    if advantages is not None:
        live &= tl.load(advantages + at // span, at < total, 0.0) != 0
    bad = scored & ((target < 0) | (target >= vocab)) | (kept != 0) & (kept != 1)
    return tl.where(scored, target, IGNORED), scored.to(tl.int32), live.to(tl.int32), bad


@triton.jit(
    do_not_specialize=["span", "total", "vocab", "expected"],
    do_not_specialize_on_alignment=["targets", "mask", "advantages"],
)
def order_kernel(
    targets: tl.tensor,
    mask: tl.tensor,
    advantages: tl.tensor,
    span: tl.tensor,
    total: tl.tensor,
    vocab: tl.tensor,
    expected: tl.tensor,
    outputs: tl.tuple,
) -> None:
    """`counts` gets the scored and live counts, and whether all is well. `expected` may be -1."""
    counts, positions, ordered_targets, scored_before, logprobs, sums = outputs
    batch = (targets, mask, advantages, span, total, vocab)
    scored_count, live_count, faults, start = 0, 0, 0, 0
    while start < total:
        _target, scored, live, bad = _classify(start + tl.arange(0, BLOCK), batch)
        scored_count, live_count = scored_count + tl.sum(scored, 0), live_count + tl.sum(live, 0)
        faults += tl.sum(bad.to(tl.int32), 0)
        start += BLOCK
    tl.store(counts, scored_count)
    tl.store(counts + 1, live_count)
    sound = (faults == 0) & ((expected < 0) | (expected == scored_count))
    tl.store(counts + 2, sound.to(tl.int32))
    tl.store(scored_before + total, scored_count)
    tl.store(sums + tl.arange(0, 8), 0.0)

    scored_so_far, live_so_far, start = 0, 0, 0
    while start < total:
        at = start + tl.arange(0, BLOCK)
        target, scored, live, _bad = _classify(at, batch)
        before = scored_so_far + tl.cumsum(scored, 0) - scored
        live_before = live_so_far + tl.cumsum(live, 0) - live
        place = tl.where(scored == 1, live_count + before - live_before, scored_count + at - before)
        place = tl.where(live == 1, live_before, place)
        tl.store(positions + place, at, at < total)
        tl.store(ordered_targets + place, target, at < total)
        tl.store(scored_before + at, before, at < total)
        tl.store(logprobs + at, 0.0, at < total)
        scored_so_far += tl.sum(scored, 0)
        live_so_far += tl.sum(live, 0)
        start += BLOCK


@triton.jit
def _at_least_one(count: tl.tensor) -> tl.tensor:
    """A count of 0 means that every term is 0 too."""
    value = tl.load(count).to(tl.float32)
    return tl.where(value == 0, 1.0, value)


@triton.jit(
    do_not_specialize=["count", "advantage_span", "weight_span", "length"],
    do_not_specialize_on_alignment=[
        *("targets", "positions", "derivatives", "advantages", "weights"),
        *("old_logprobs", "ref_logprobs", "normalizer", "tokens"),
    ],
)
def objective_kernel(
    stats: tl.tensor,
    targets: tl.tensor,
    positions: tl.tensor,
    derivatives: tl.tensor,
    count: tl.tensor,
    advantages: tl.tensor,
    advantage_span: tl.tensor,
    weights: tl.tensor,
    weight_span: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    settings: tl.tuple,
    scored_before: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    normalizer: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    sums: tl.tensor,
) -> None:
    """With no `advantages` a token's loss is -logp. With `scored_before`, rows are averaged."""
    if normalizer is not None:
        scale /= _at_least_one(normalizer)
    zeros, start = tl.zeros((BLOCK,), tl.float32), 0
    losses, entropies, kls, lows, highs = zeros, zeros, zeros, zeros, zeros
    while start < count:
        index = start + tl.arange(0, BLOCK)
        scored = tl.load(targets + index, index < count, IGNORED) >= 0
        at = tl.load(positions + index, scored, 0).to(tl.int32)
        logprob = tl.load(stats + index * 5, scored, 0.0)
        tl.store(logprobs + at, logprob, scored)
        entropies += tl.load(stats + index * 5 + 1, scored, 0.0)
        if advantages is None:
            term, derivative = -logprob, tl.where(scored, -1.0, 0.0)
        else:
            advantage = tl.load(advantages + at // advantage_span, scored, 0.0)
            weight = 1.0 if weights is None else tl.load(weights + at // weight_span, scored, 0.0)
            term, derivative, kl, low, high = clipped_terms(
                logprob, advantage, weight, old_logprobs, ref_logprobs, at, scored, settings
            )
            kls, lows, highs = kls + kl, lows + low, highs + high
        share = scale
        if scored_before is not None:
            row = scored_before + at // length * length
            share /= tl.load(row + length, scored, 1) - tl.load(row, scored, 0)
        losses += term * share
        tl.store(derivatives + index, derivative * share, index < count)
        start += BLOCK
    parts = (losses, entropies, kls, lows, highs, lows + highs)
    for i in tl.static_range(6):
        part = tl.sum(parts[i], 0)
        tl.store(sums + i, tl.load(sums + i) + (part / _at_least_one(tokens) if i > 0 else part))
