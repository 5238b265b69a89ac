"""Sigmoid DPO with length shaping, and its derivative, a program per pair of [L] rows.

    reward = beta * sum_t w_t (logp_t - ref_t) [/ length],  w_t = ld_alpha past the shorter length
    loss   = -log sigmoid(chosen - rejected - length_penalty * (length difference) - margin)

It reads 9 bytes and writes 4 bytes a token.
"""

import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.triton_launch import REGISTERS, WithDerivative, launch
from rlkern.kernels.triton_math import log1p
from rlkern.objectives import preference


@triton.jit
def _length(scored: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    length = 0
    start = 0
    while start < width:
        at = start + tl.arange(0, BLOCK)
        length += tl.sum(tl.load(scored + at, mask=at < width, other=0).to(tl.int32), 0)
        start += BLOCK
    return length


@triton.jit
def _token_weights(
    scored: tl.tensor,
    at: tl.tensor,
    width: tl.tensor,
    shared_left: tl.tensor,
    ld_alpha: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A block's w_t, and how much of the shared length is left after it."""
    flags = tl.load(scored + at, mask=at < width, other=0).to(tl.int32)
    weights = tl.where(tl.cumsum(flags, 0) <= shared_left, 1.0, ld_alpha) * flags
    return weights, shared_left - tl.sum(flags, 0)


@triton.jit
def _log_ratio(
    logprobs: tl.tensor,
    scored: tl.tensor,
    ref: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    shared: tl.tensor,
    ld_alpha: tl.tensor,
    REF_PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = 0.0
    start = 0
    while start < width:
        at = start + tl.arange(0, BLOCK)
        weights, shared = _token_weights(scored + row * width, at, width, shared, ld_alpha)
        values = tl.load(logprobs + row * width + at, mask=at < width, other=0.0)
        if REF_PER_TOKEN:
            values -= tl.load(ref + row * width + at, mask=at < width, other=0.0)
        total += tl.sum(weights * values, 0)
        start += BLOCK
    if not REF_PER_TOKEN:
        total -= tl.load(ref + row)
    return total


@triton.jit
def _write_derivative(
    out: tl.tensor,
    scored: tl.tensor,
    width: tl.tensor,
    shared: tl.tensor,
    ld_alpha: tl.tensor,
    factor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start = 0
    while start < width:
        at = start + tl.arange(0, BLOCK)
        weights, shared = _token_weights(scored, at, width, shared, ld_alpha)
        tl.store(out + at, factor * weights, mask=at < width)
        start += BLOCK


@triton.jit(do_not_specialize=["pairs", "width"])
def preference_kernel(
    logprobs: tl.tensor,
    scored: tl.tensor,
    ref: tl.tensor,
    margins: tl.tensor,
    out: tl.tensor,
    derivative: tl.tensor,
    pairs: tl.tensor,
    width: tl.tensor,
    beta: tl.tensor,
    length_penalty: tl.tensor,
    ld_alpha: tl.tensor,
    NORMALIZE: tl.constexpr,
    REF_PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    won = tl.program_id(0).to(tl.int64)
    lost = won + pairs
    won_length = _length(scored + won * width, width, BLOCK)
    lost_length = _length(scored + lost * width, width, BLOCK)
    shared = tl.minimum(won_length, lost_length)
    won_scale, lost_scale = beta, beta
    if NORMALIZE:
        won_scale = beta / tl.maximum(won_length, 1)
        lost_scale = beta / tl.maximum(lost_length, 1)
    chosen = won_scale * _log_ratio(
        logprobs, scored, ref, won, width, shared, ld_alpha, REF_PER_TOKEN, BLOCK
    )
    rejected = lost_scale * _log_ratio(
        logprobs, scored, ref, lost, width, shared, ld_alpha, REF_PER_TOKEN, BLOCK
    )
    logit = chosen - rejected - length_penalty * (won_length - lost_length)
    if margins is not None:
        logit -= tl.load(margins + won)
    small = tl.exp(-tl.abs(logit))
    tl.store(out + won, tl.maximum(-logit, 0.0) + log1p(small))
    tl.store(out + pairs + won, chosen)
    tl.store(out + pairs + lost, rejected)
    pull = tl.where(logit > 0, small, 1.0) / (1.0 + small)
    at = won * width
    _write_derivative(
        derivative + at, scored + at, width, shared, ld_alpha, -pull * won_scale, BLOCK
    )
    at = lost * width
    _write_derivative(
        derivative + at, scored + at, width, shared, ld_alpha, pull * lost_scale, BLOCK
    )


def pair_terms(
    logprobs: Tensor, batch: preference.PreferenceBatch, settings: preference.PreferenceSettings
) -> preference.PairTerms:
    if settings.loss_type != "sigmoid" or settings.label_smoothing:
        return preference.pair_terms(logprobs, batch, settings)
    pairs, width = len(logprobs) // 2, logprobs.shape[1]
    out, derivative = logprobs.new_empty(3, pairs), logprobs.new_empty(2, pairs, width)
    given = (batch.scored, batch.ref_logprobs, batch.margins)
    launch(
        preference_kernel,
        pairs,
        logprobs.detach().contiguous(),
        *(None if tensor is None else tensor.contiguous() for tensor in given),
        out,
        derivative,
        pairs,
        width,
        *map(float, (settings.beta, settings.length_penalty, settings.ld_alpha)),
        NORMALIZE=bool(settings.length_normalize),
        REF_PER_TOKEN=batch.ref_logprobs.dim() == 2,
        BLOCK=512,
        maxnreg=REGISTERS,
    )
    loss = WithDerivative.apply(logprobs, out[0, :, None], derivative)
    return preference.PairTerms(loss[:, 0], out[1:])
