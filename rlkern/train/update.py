"""One update: gradients over all micro-batches and processes, then AdamW."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rlkern.models.policy import whole
from rlkern.ops import LossOutput, fused_loss
from rlkern.options import DivergedError
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.batches import Unit, head_input
from rlkern.train.run import Run

Loss = Callable[[Sequence[Unit], int], LossOutput]  # of a micro-batch and the step's normaliser
_FILLER = Unit((Trajectory((0,)).wrote((0,), "", "eos"),), 0)


def split(run: Run, units: Sequence[Unit]) -> Iterator[list[Unit]]:
    sequences = [unit.sequences() for unit in units]
    for indices in run.policy.micro_batches(sequences, run.config.micro_batch_tokens):
        yield [units[index] for index in indices]


def _no_loss(run: Run) -> LossOutput:
    inputs, head = head_input(run.policy, [_FILLER]), run.policy.head.options
    return fused_loss(lambda logprobs: 0 * logprobs.sum(), *inputs, **head)


def accumulate(run: Run, loss: Loss, units: Sequence[Unit]) -> dict[str, float]:
    """Leaves the whole step's gradient on every process, and returns the loss's metrics."""
    policy, sharded = run.policy, run.policy.tuning.fsdp
    parts = list(split(run, [unit for unit in units if unit.live]))
    counts = run.gather([(sum(unit.count for unit in units), len(parts))])
    normalizer, most = sum(count for count, _ in counts), max(own for _, own in counts)
    outputs = []
    # FSDP needs as many passes on every process, and it averages over them.
    for part in parts + [[]] * (most - len(parts) if sharded else 0):
        with policy.autocast():
            out = policy.root(partial(loss, part, normalizer) if part else partial(_no_loss, run))
        (out.loss * run.count if sharded else out.loss).backward()
        values = torch.stack(
            [value.detach().double() for value in (out.loss, *out.metrics.values())]
        )
        outputs.append((sum(unit.count for unit in part), ["loss", *out.metrics], values))
    parameters = policy.trainable().values()
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    if run.count > 1 and not sharded:
        # One sum after the last micro-batch: processes may run different numbers of them, or none.
        for work in [torch.distributed.all_reduce(p.grad, async_op=True) for p in parameters]:
            work.wait()

    found = run.gather((count, names, values.tolist()) for count, names, values in outputs if count)
    row: dict[str, float] = defaultdict(float, loss=0.0)
    counted = sum(count for count, _, _ in found)
    for count, names, numbers in found:
        for name, value in zip(names, numbers, strict=True):
            row[name] += value if name in ("loss", "num_tokens") else value * count / counted
    return row


class Optimizer:
    def __init__(self, run: Run) -> None:
        self.config, self.parameters = run.config, run.policy.trainable()
        groups = [
            {
                "params": [p for p in self.parameters.values() if (p.dim() > 1) == matrix],
                "weight_decay": decay,
            }
            for matrix, decay in ((True, run.config.weight_decay), (False, 0))
        ]
        self.adam = torch.optim.AdamW(groups, fused=True)
        for parameter in self.parameters.values():  # now, so that a checkpoint can be read into it
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[parameter] = {"step": torch.zeros((), device=run.device), **moments}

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
