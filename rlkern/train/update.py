"""One update: gradients over all micro-batches and ranks, then AdamW."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkern.models.policy import Policy
from rlkern.models.weights import whole
from rlkern.ops import LossOutput, fused_loss
from rlkern.options import DivergedError
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.batches import S, Sample, head_input, micro_batches
from rlkern.train.config import StageConfig
from rlkern.train.ranks import Ranks

_FILLER = Sample((Trajectory((0,)).wrote((0,), "", "eos"),), 0)


def _no_loss(policy: Policy) -> LossOutput:
    inputs = head_input(policy, [_FILLER])
    return fused_loss(lambda logprobs: 0 * logprobs.sum(), *inputs, **policy.head.options)


def accumulate(
    ranks: Ranks,
    policy: Policy,
    loss: Callable[[Sequence[S], int], LossOutput],
    samples: Sequence[S],
    tokens: int | None,
) -> dict[str, float]:
    """Leaves the whole step's gradient on every rank, and returns the loss's metrics.

    `loss` gets a micro-batch of up to `tokens` tokens, and the step's normaliser.
    """
    sharded, live = policy.tuning.fsdp, [sample for sample in samples if sample.live]
    parts = [[live[i] for i in indices] for indices in micro_batches(policy, live, tokens)]
    counts = ranks.gather([(sum(sample.count for sample in samples), len(parts))])
    normalizer, most = sum(count for count, _ in counts), max(passes for _, passes in counts)
    outputs = []

    def backward(part: list[S]) -> None:
        with policy.autocast():
            out = policy.root(
                partial(loss, part, normalizer) if part else partial(_no_loss, policy)
            )
        (out.loss * ranks.count if sharded else out.loss).backward()  # FSDP averages over ranks
        values = torch.stack([v.detach().double() for v in (out.loss, *out.metrics.values())])
        outputs.append((sum(sample.share for sample in part), ["loss", *out.metrics], values))

    if sharded:  # every rank must run as many passes, and none may leave one halfway
        for part in parts + [[]] * (most - len(parts)):
            with ranks.interruptible():
                pass
            backward(part)
    else:
        with ranks.interruptible():
            for part in parts:
                backward(part)
    parameters: Any = policy.trainable().values()
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    if ranks.count > 1 and not sharded:
        # One sum after the last micro-batch: ranks may run different numbers of them, or none.
        for work in [torch.distributed.all_reduce(p.grad, async_op=True) for p in parameters]:
            work.wait()  # type: ignore[union-attr]

    found = ranks.gather(
        (share, names, values.tolist()) for share, names, values in outputs if share
    )
    row: dict[str, float] = defaultdict(float, loss=0.0)
    shares = sum(share for share, _, _ in found)
    for share, names, numbers in found:
        for name, value in zip(names, numbers, strict=True):
            row[name] += value if name in ("loss", "num_tokens") else value * share / shares
    return row


class Optimizer:
    """AdamW with clipping, whose whole state is tensors that a checkpoint can name."""

    def __init__(self, policy: Policy, config: StageConfig) -> None:
        self.config, self.parameters = config, policy.trainable()
        groups = [
            {
                "params": [p for p in self.parameters.values() if (p.dim() > 1) == matrix],
                "weight_decay": decay,
            }
            for matrix, decay in ((True, config.weight_decay), (False, 0))
        ]
        self.adam = torch.optim.AdamW(groups, fused=True)
        self.adam.zero_grad()  # a loaded model may come with gradients
        for parameter in self.parameters.values():  # now, so that a checkpoint can be read into it
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[parameter] = {"step": torch.zeros((), device=policy.device), **moments}

    def tensors(self) -> dict[str, Tensor]:
        """The weights and their state."""
        return dict(self.parameters) | {
            f"{name}/{kind}": tensor
            for name, parameter in self.parameters.items()
            for kind, tensor in self.adam.state[parameter].items()
        }

    def checked_norm(self, loss: float, step: int) -> float:
        grads = [parameter.grad for parameter in self.parameters.values()]
        total = torch.nn.utils.get_total_norm(grads)  # type: ignore[arg-type]
        norm = whole(total).item()
        if not math.isfinite(loss + norm):
            raise DivergedError(f"step {step} has loss {loss} and gradient norm {norm}")
        if norm > self.config.max_grad_norm:
            torch._foreach_mul_(grads, self.config.max_grad_norm / norm)  # type: ignore[arg-type]
        return norm

    def step(self, rate: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = rate
        self.adam.step()
        self.adam.zero_grad()
