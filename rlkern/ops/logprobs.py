"""Per-token log-probs and entropy, from hidden states or from logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.head import schedule
from rlkern.head.arguments import prepare
from rlkern.head.checks import IGNORE_INDEX, check_tokens, checker, scored_tokens, token_faults
from rlkern.head.logits import LogitScores
from rlkern.head.rowwise import no_targets
from rlkern.head.support import allowed_ids, checked_ids, levels_at, normalize_over
from rlkern.options import InputError, check_number


class TokenScores(NamedTuple):
    """Both have the shape of `targets`, and are 0 where a token is not scored."""

    logprobs: Tensor
    entropy: Tensor | None


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> TokenScores:
    """Differentiable log p(target) under softmax(hidden @ weight.T), without the full logits.

    `hidden` is [B, L, H] or [N, H], `weight` is [V, H], and `targets` is already shifted to line
    up with `hidden`. A token is scored where `mask` is true and its target is not -100.
    `bias`, `logit_scale`, `softcap` and `temperature` apply in that order. `memory_budget` is the
    most bytes of logits alive at a time. `support` holds each token's K allowed ids, padded with
    -1: log-probs are then normalised over those, and the entropy stays that of the vocabulary.
    """
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, targets, mask, *head)
    outputs = schedule.scores(inputs, args._replace(entropy_grad=bool(entropy)), support)
    return TokenScores(outputs["logprobs"], outputs["entropy"] if entropy else None)


def linear_logprobs_at(
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> Tensor:
    """`linear_logprobs` of several ids a token, such as a teacher's top k, for the cost of one.

    `ids` is [..., K], padded with -1. The result has its shape, is normalised over the whole
    vocabulary, and is 0 at padding and where `mask` is false.
    """
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, no_targets(hidden), mask, *head)
    if args.shard:
        raise InputError("linear_logprobs_at cannot be used with a sharded weight")
    ids, outside = checked_ids("ids", ids, args.scored, weight.shape[0])
    checker(mask, args.targets)([outside])
    present = ids >= 0
    levels = levels_at(inputs, args, ids.flatten(0, -2).contiguous()).view(ids.shape)
    # The dense pass scores each token's likeliest id, and the others differ by their logits.
    levels = levels.where(present, -torch.inf).clamp(min=-1e30)
    best = levels.argmax(-1, keepdim=True)
    scored = present.any(-1)
    targets = ids.gather(-1, best)[..., 0].clamp(min=0).where(scored, IGNORE_INDEX)
    anchor = schedule.scores(inputs, args._replace(targets=targets, scored=scored), None)
    gaps = (levels - levels.gather(-1, best)) * args.transform.outer
    return (anchor["logprobs"][..., None] + gaps).where(present, 0)


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    temperature: float = 1.0,
    backend: str = "auto",
) -> TokenScores:
    """`linear_logprobs` for logits that already exist, [B, L, V] or [N, V]. They are only read."""
    check_tokens("logits", logits, targets, mask)
    check_number("temperature", temperature, above=0)
    targets, vocab, scale = targets.long(), logits.shape[-1], float(1 / temperature)
    if support is None or entropy:  # first, so that a GPU works while the checks are launched
        dense = logits if logits.stride(-1) == 1 else logits.contiguous()
        labels = targets if mask is None else targets.where(mask.bool(), IGNORE_INDEX)
        logprobs, entropies = LogitScores.apply(dense, labels, scale, backend)
    scored = scored_tokens(targets, mask)
    ids, faults = (None, []) if support is None else allowed_ids(support, targets, scored, vocab)
    checker(mask, targets)([*token_faults(targets, mask, scored, vocab), *faults])
    if ids is not None:
        chosen = logits.gather(-1, ids.clamp(min=0).unflatten(0, targets.shape)).flatten(0, -2)
        logprobs = normalize_over(ids, chosen, targets, scored, scale, backend)
    return TokenScores(logprobs, entropies if entropy else None)
