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

BLOCK = tl.constexpr(512)


@triton.jit
def _length(scored: tl.tensor, width: tl.tensor) -> tl.tensor:
    length = 0
    start = 0
    while start < width:
        at = start + tl.arange(0, BLOCK)
        length += tl.sum(tl.load(scored + at, mask=at < width, other=0).to(tl.int32), 0)
        start += BLOCK
    return length


@triton.jit
def _token_weights(
    pair: tl.tuple, row: tl.tensor, at: tl.tensor, shared_left: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A block's w_t, and how much of the shared length is left after it."""
    scored, width, _shared, ld_alpha = pair
    flags = tl.load(scored + row * width + at, mask=at < width, other=0).to(tl.int32)
    weights = tl.where(tl.cumsum(flags, 0) <= shared_left, 1.0, ld_alpha) * flags
    return weights, shared_left - tl.sum(flags, 0)


@triton.jit
def _log_ratio(
    pair: tl.tuple, row: tl.tensor, logprobs: tl.tensor, ref: tl.tensor, REF_PER_TOKEN: tl.constexpr
) -> tl.tensor:
    width, shared, total, start = pair[1], pair[2], 0.0, 0
    while start < width:
        at = start + tl.arange(0, BLOCK)
        weights, shared = _token_weights(pair, row, at, shared)
        values = tl.load(logprobs + row * width + at, mask=at < width, other=0.0)
        if REF_PER_TOKEN:
            values -= tl.load(ref + row * width + at, mask=at < width, other=0.0)
        total += tl.sum(weights * values, 0)
        start += BLOCK
    if not REF_PER_TOKEN:
        total -= tl.load(ref + row)
    return total


@triton.jit
def _write_derivative(pair: tl.tuple, row: tl.tensor, out: tl.tensor, factor: tl.tensor) -> None:
    width, shared, start = pair[1], pair[2], 0
    while start < width:
        at = start + tl.arange(0, BLOCK)
        weights, shared = _token_weights(pair, row, at, shared)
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
) -> None:
    won = tl.program_id(0).to(tl.int64)
    lost = won + pairs
    won_length = _length(scored + won * width, width)
    lost_length = _length(scored + lost * width, width)
    pair = (scored, width, tl.minimum(won_length, lost_length), ld_alpha)
    won_scale, lost_scale = beta, beta
    if NORMALIZE:
        won_scale = beta / tl.maximum(won_length, 1)
        lost_scale = beta / tl.maximum(lost_length, 1)
    chosen = won_scale * _log_ratio(pair, won, logprobs, ref, REF_PER_TOKEN)
    rejected = lost_scale * _log_ratio(pair, lost, logprobs, ref, REF_PER_TOKEN)
    logit = chosen - rejected - length_penalty * (won_length - lost_length)
    if margins is not None:
        logit -= tl.load(margins + won)
    small = tl.exp(-tl.abs(logit))
    tl.store(out + won, tl.maximum(-logit, 0.0) + log1p(small))
    tl.store(out + pairs + won, chosen)
    tl.store(out + pairs + lost, rejected)
    pull = tl.where(logit > 0, small, 1.0) / (1.0 + small)
    _write_derivative(pair, won, derivative + won * width, -pull * won_scale)
    _write_derivative(pair, lost, derivative + lost * width, pull * lost_scale)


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
        maxnreg=REGISTERS,
    )
    loss = WithDerivative.apply(logprobs, out[0, :, None], derivative)
    return preference.PairTerms(loss[:, 0], out[1:])
