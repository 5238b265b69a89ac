"""Draws one token a row from logits, with each row's own random numbers."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from rlkern.models.padding import on_device

_BLOCK = 128


def _invert(probs: Tensor, points: Tensor) -> Tensor:
    """[rows, 1]: the column at each point, from (0, 1], of a row's cumulative distribution."""
    # In fp32, a running sum near 1 cannot step by the probability of a rare token.
    cumulative = probs.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp_(
        max=probs.shape[1] - 1
    )


def _pick(probs: Tensor, sources: Sequence[Random]) -> Tensor:
    """A block of the vocabulary and then a token in it, since a running sum over all is slow."""
    numbers = [[[1 - source.random()] for source in sources] for _ in range(2)]
    outer, inner = on_device(numbers, probs.device, torch.float64)
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block = _invert(blocks.sum(2), outer)
    return block * _BLOCK + _invert(blocks.take_along_dim(block[..., None], 1)[:, 0], inner)


def draw(
    logits: Tensor, temperature: float, top_p: float, sources: Sequence[Random]
) -> tuple[list[int], list[float]]:
    """Tokens, and their log-probs at this temperature over the whole vocabulary."""
    probs = (logits if temperature in (0, 1) else logits / temperature).softmax(1)
    if spare := -probs.shape[1] % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, spare))
    tokens = _pick(probs, sources) if temperature else logits.argmax(1, keepdim=True)
    rows, left = list(range(len(probs))), probs
    # Drawing again when a token is outside the nucleus is exact, and much cheaper than a sort.
    while temperature and top_p < 1:
        likelier = left.where(left > left.gather(1, tokens[rows]), 0)
        outside = (likelier.sum(1) >= top_p).nonzero()[:, 0].tolist()
        if not outside:
            break
        rows, left = [rows[i] for i in outside], likelier[outside]
        tokens[rows] = _pick(left, [sources[row] for row in rows])
    both = torch.cat([tokens.double(), probs.gather(1, tokens).double().log()], 1).T.tolist()
    return list(map(int, both[0])), both[1]
