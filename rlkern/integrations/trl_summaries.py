"""Summaries of each row of logits that TRL logs. They have no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkern.head import schedule
from rlkern.head.arguments import prepare
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.tensors import slab_rows
from rlkern.ops.logprobs import TokenScores
from rlkern.options import InputError


def _summary(name: str, logits: Tensor, targets: Tensor, transform: Transform) -> Tensor:
    if name == "is_top1":
        return logits.argmax(1) == targets
    if name == "mean_logits" and not transform.inner:
        return logits.mean(1, dtype=torch.float32) * transform.outer
    slabs = logits.split(slab_rows(logits.shape[1], logits.device))
    scaled = (transform.level(slab.float()) * transform.outer for slab in slabs)
    if name == "mean_logits":
        return torch.cat([slab.mean(1) for slab in scaled])
    return torch.cat([slab.softmax(1).square().sum(1).log() for slab in scaled])


def _blank(targets: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    return {
        name: targets.new_zeros(
            targets.shape, dtype=torch.bool if name == "is_top1" else torch.float32
        )
        for name in names
    }


def summarize(
    logits: Tensor, targets: Tensor, names: Sequence[str], temperature: float
) -> dict[str, Tensor]:
    """`names` are among mean_logits, is_top1 and log_sum_sq_probs. Rows with no target get 0."""
    rows, transform = (logits.flatten(0, -2), targets.flatten()), Transform.of(1, None, temperature)
    return {
        name: _summary(name, *rows, transform).view(targets.shape).where(targets >= 0, zeros)
        for name, zeros in _blank(targets, names).items()
    }


def summarized_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    support: Tensor | None,
    names: Sequence[str] | None,
    *,
    entropy: bool,
    **head: Any,
) -> tuple[TokenScores, dict[str, Tensor]]:
    """`linear_logprobs`, and the summaries of each chunk while its logits are alive.

    Summaries need logits, so they rule out the Triton product. An empty `names` does too, unlike
    None, which gives a reference model the same arithmetic as its policy.
    """
    inputs, call = prepare(hidden, weight, targets, None, **head)
    if names and (call.shard or support is not None):
        raise InputError(f"{', '.join(names)} need whole rows of logits: no shard and no support")
    results = _blank(targets, names or ())

    def observe(at: Tensor | slice, logits: Tensor, own: Tensor) -> None:
        for name, result in results.items():
            result.view(-1)[at] = _summary(name, logits, own, call.transform)

    call = call._replace(entropy_grad=entropy, observe=None if names is None else observe)
    logprobs, entropies = schedule.scores(inputs, call, support)
    return TokenScores(logprobs, entropies if entropy else None), results
