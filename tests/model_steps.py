"""A training step and the logits of one sequence, at the level of Policy."""

from types import SimpleNamespace

import torch

import rlkern

IDS = (3, 4, 5, 6, 7, 8, 9, 10, 3, 5, 7, 9)  # longer than the windows of todays_models
ROW = SimpleNamespace(prompt=IDS[:3], completion=IDS[3:], actions=[True] * len(IDS[3:]))


@torch.no_grad()
def logits(policy, ids=IDS):
    """After each of `ids`."""

    def run():
        row = SimpleNamespace(prompt=ids[:1], completion=(*ids[1:], 2), actions=[True] * len(ids))
        return policy.head.logits(policy.head_input([row]).hidden[0])

    return policy.root(run)


def step(policy):
    """Returns the loss before the step."""

    def mean_nll():
        hidden, weight, targets, mask = policy.head_input([ROW])
        scores = rlkern.linear_logprobs(hidden, weight, targets, mask=mask, **policy.head.options)
        return -scores.logprobs.mean()

    optimizer = torch.optim.AdamW(policy.trainable().values(), 1e-3)
    loss = policy.root(mean_nll)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
