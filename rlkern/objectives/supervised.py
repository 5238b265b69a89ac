"""The negative log-likelihood of the targets. Per-token tensors are 0 where not scored."""

from typing import NamedTuple

from torch import Tensor


class SupervisedBatch(NamedTuple):
    scored: Tensor
    normalizer: Tensor | None


def supervised_loss(
    logprobs: Tensor, entropy: Tensor | None, batch: SupervisedBatch
) -> tuple[Tensor, dict[str, Tensor]]:
    tokens = batch.scored.sum()
    some_tokens, metrics = tokens.clamp(min=1), {"num_tokens": tokens}
    if entropy is not None:
        metrics["entropy"] = entropy.detach().sum() / some_tokens
    count = some_tokens if batch.normalizer is None else batch.normalizer
    return -logprobs.sum() / count, metrics
