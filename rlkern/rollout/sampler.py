"""Sampling with one prefill a prompt, where finished rows leave the batch.

It does not use `generate`, so a model's own generation config cannot change the settings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlkern.models.policy import Policy, Tokens
from rlkern.rollout.trajectory import Trajectory


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    batch_size: int = 64


def draw(logits: Tensor, settings: Sampling, generator: torch.Generator | None) -> Tensor:
    """One token a row, by inverting the cumulative distribution."""
    if settings.temperature == 0:
        return logits.argmax(1)
    probs = (logits / settings.temperature).softmax(1)
    tokens = torch.empty(len(probs), dtype=torch.long, device=probs.device)
    waiting = torch.arange(len(probs), device=probs.device)
    # Drawing again when a token is outside the nucleus is exact, and much cheaper than a sort.
    while len(waiting):
        # In fp32, a running sum near 1 cannot step by the probability of a rare token.
        cumulative = probs.cumsum(1, dtype=torch.float64)
        point = torch.rand(len(probs), 1, generator=generator, dtype=torch.float64).to(probs.device)
        drawn = torch.searchsorted(cumulative, (1 - point) * cumulative[:, -1:])
        tokens[waiting] = drawn[:, 0].clamp_(max=probs.shape[1] - 1)
        if settings.top_p == 1:
            break
        outside = probs.where(probs > probs.gather(1, drawn), 0).sum(1) >= settings.top_p
        waiting, probs = waiting[outside], probs[outside]
    return tokens


def _complete(
    policy: Policy, prompts: Sequence[Tokens], settings: Sampling, generator: torch.Generator | None
) -> list[list[int]]:
    context = policy.start(prompts)
    hidden, active = context.last_hidden, list(range(len(prompts)))
    completions: list[list[int]] = [[] for _ in prompts]
    for step in range(1, settings.max_new_tokens + 1):
        tokens = draw(policy.head.logits(hidden), settings, generator)
        for row, token in zip(active, tokens.tolist(), strict=True):
            completions[row].append(token)
        going = [i for i, row in enumerate(active) if completions[row][-1] not in policy.eos_ids]
        if not going or step == settings.max_new_tokens:
            break
        if len(going) < len(active):
            rows = torch.tensor(going, device=tokens.device)
            context.select(rows)
            tokens, active = tokens[rows], [active[i] for i in going]
        hidden = context.extend(tokens[:, None], torch.ones_like(tokens[:, None]).bool())[:, 0]
    return completions


@torch.no_grad()
def sample(
    policy: Policy,
    prompts: Sequence[Tokens],
    settings: Sampling,
    generator: torch.Generator | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> list[Trajectory]:
    """One trajectory for each entry of `prompts`. Repeat a prompt to get a group."""
    order = sorted(range(len(prompts)), key=lambda i: (len(prompts[i]), prompts[i]))
    trajectories = {}
    for start in range(0, len(order), settings.batch_size):
        batch = order[start : start + settings.batch_size]
        completions = _complete(policy, [prompts[i] for i in batch], settings, generator)
        for i, ids in zip(batch, completions, strict=True):
            finished = ids[-1] in policy.eos_ids
            text = policy.tokenizer.decode(ids[:-1] if finished else ids, skip_special_tokens=True)
            trajectories[i] = Trajectory(prompts[i], tuple(ids), finished, text)
        advance(len(batch))
    return [trajectories[i] for i in range(len(prompts))]
