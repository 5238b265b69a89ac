"""Checks a sampler's log-probs against the model's own forward pass."""

import math
from collections.abc import Callable, Sequence

import torch

from rlkern.models.network import Network
from rlkern.models.padding import on_device
from rlkern.models.prefixes import Tokens
from rlkern.rollout.sampler import Completion, Request

# Shared prefixes, a prompt that needs no prefill, and enough rows for compiled layers to be used.
_PROMPTS = [(1, 2, 3, 4), (2,), (1, 2, 4, 3, 1), (3, 1), (1, 2, 3, 4)]
_REPLY = (4, 1, 2)


Sampled = list[tuple[Tokens, dict[int, float]]]  # sequences, with the sampled log-probs by position


def sample_turns(
    generate: Callable[[list[Request]], Sequence[Completion]], network: Network, dtype: torch.dtype
) -> Sampled:
    """Two turns of a few short rows. `generate` must draw at temperature 1."""
    budget = 2 if dtype.itemsize >= 4 else 8  # rounding is judged by its mean
    # The lowest ids are control tokens, after which rounding alone can move a log-prob by 2.
    offset = network.head.linear.out_features // 64
    reply, *contexts = (tuple(offset + token for token in ids) for ids in (_REPLY, *_PROMPTS))
    logprobs: list[dict[int, float]] = [{} for _ in contexts]
    for turn in range(2):
        contexts = [context + reply * turn for context in contexts]
        requests = [Request(context, budget, seed) for seed, context in enumerate(contexts)]
        for row, completion in enumerate(generate(requests)):
            logprobs[row] |= dict(enumerate(completion.logprobs, len(contexts[row])))
            contexts[row] += completion.tokens
    return list(zip(contexts, logprobs, strict=True))


def disagreement(sampled: Sampled, network: Network, dtype: torch.dtype) -> str | None:
    """How the samples differ from each row run alone; None if only by rounding to `dtype`."""
    gaps = []
    for sequence, logprobs in sampled:
        ids = on_device(sequence, network.device)
        hidden = network.model.base_model(input_ids=ids[None], use_cache=False).last_hidden_state
        exact = network.head.logits(hidden[0, :-1]).log_softmax(1).gather(1, ids[1:, None]).tolist()
        for position, logprob in logprobs.items():
            # A likely token's log-prob hardly moves with its logit, which would hide a fault.
            slope = max(0.01, -math.expm1(logprob)) if dtype.itemsize >= 4 else 1
            gaps.append(abs(logprob - exact[position - 1][0]) / slope)
    in_fp32 = 1e-3 if network.device.type == "cpu" else 2e-2  # a GPU may be set to use TF32
    if sum(min(gap, 1.0) for gap in gaps) / len(gaps) <= (in_fp32 if dtype.itemsize >= 4 else 0.15):
        return None
    return f"its log-probs are {sum(gaps) / len(gaps):.2g} from the model's own, on average"
