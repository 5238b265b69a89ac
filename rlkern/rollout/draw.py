"""Draws one token a row from logits, by each row's own random numbers.

Nothing here waits for a GPU, so a draw can be part of a CUDA graph.
"""

import numpy as np
import torch
from torch import Tensor

from rlkern.rollout.sampler import Sampling

_BLOCK = 128


def _invert(probs: Tensor, points: Tensor) -> Tensor:
    """[rows, 1]: the column at each point, from (0, 1], of a row's cumulative distribution."""
    # In fp32, a running sum near 1 cannot step by the probability of a rare token.
    cumulative = probs.cumsum(1, dtype=torch.float64)
    columns = torch.searchsorted(cumulative, points * cumulative[:, -1:])
    return columns.clamp_(max=probs.shape[1] - 1)


def _pick(probs: Tensor, uniforms: Tensor) -> Tensor:
    """A block of the vocabulary and then a token in it, since a running sum over all is slow."""
    vocabulary = probs.shape[1]
    if spare := -vocabulary % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, spare))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block = _invert(blocks.sum(2), uniforms[0, :, None])
    inside = blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0]
    tokens = _invert(inside, uniforms[1, :, None]).add_(block, alpha=_BLOCK)
    # Logits of NaN must still give a token, since the next step runs before anyone looks.
    return tokens.clamp_(max=vocabulary - 1) if spare else tokens


def _descending(probs: Tensor) -> Tensor:
    if probs.is_cpu:  # NumPy's sort is vectorised, and makes no indices
        return torch.from_numpy(np.sort(probs.numpy())).flip(1)
    return probs.sort(1, descending=True).values


def _truncated(probs: Tensor, settings: Sampling) -> Tensor:
    """`probs` with zeros for the tokens that are not kept. Equally likely ones stay together."""
    likeliest = None
    if 0 < settings.top_k < probs.shape[1]:
        likeliest = probs.topk(settings.top_k).values
        probs = probs.where(probs >= likeliest[:, -1:], 0)
    if settings.top_p < 1:
        likeliest = _descending(probs) if likeliest is None else likeliest
        wanted = settings.top_p * probs.sum(1, keepdim=True).double()
        last = torch.searchsorted(likeliest.cumsum(1, dtype=torch.float64), wanted)
        floor = likeliest.gather(1, last.clamp_(max=likeliest.shape[1] - 1))
        probs = probs.where(probs >= floor, 0)
    if settings.min_p:
        probs = probs.where(probs >= settings.min_p * probs.amax(1, keepdim=True), 0)
    return probs


def draw(logits: Tensor, uniforms: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens, and their probabilities at this temperature over the whole vocabulary.

    `uniforms` is [2, rows] in float64, from (0, 1].
    """
    temperature = settings.temperature
    probs = (logits if temperature in (0, 1) else logits / temperature).softmax(1)
    if temperature:
        tokens = _pick(_truncated(probs, settings), uniforms)
    else:
        tokens = logits.argmax(1, keepdim=True)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0]
