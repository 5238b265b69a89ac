"""rlkern's error over eager PyTorch's with bf16 matmuls, emulated on a CPU.

python -m benchmarks.precision
"""

from itertools import product
from unittest.mock import patch

import torch

import rlkern
from rlkern.kernels.head import matmuls
from tests import oracle


def wide_multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, *, add: bool) -> None:
    """A GPU's matmul, which can write its fp32 sum without rounding it."""
    result = a.float() @ b.float()
    out.copy_(result + out if add else result)


def ratios(spread: float, sampled: bool, rows: int) -> list[float]:
    torch.manual_seed(0)
    hidden, weight, targets, mask = oracle.batch(4, 64, 64, 1025, torch.bfloat16, spread)
    exact, advantages = oracle.doubles(hidden, weight), torch.randn(4)
    if sampled:
        targets = torch.distributions.Categorical(logits=exact[0] @ exact[1].T).sample()
    rest = targets, mask, advantages
    out = rlkern.grpo_loss(hidden, weight, *rest, memory_budget=oracle.budget(rows, weight, 2))
    ours = [out.logprobs, *torch.autograd.grad(out.loss, [hidden, weight])]
    eager, truth = oracle.grpo_step(hidden, weight, *rest), oracle.grpo_step(*exact, *rest)
    return [
        oracle.error(a, c) / oracle.error(b, c) for a, b, c in zip(ours, eager, truth, strict=True)
    ]


if __name__ == "__main__":
    for name, multiply in (("GPU", wide_multiply), ("CPU", matmuls.multiply)):
        with patch.multiple(matmuls, multiply=multiply, matmul_dtype=lambda dtype, device: dtype):
            table = [ratios(*case) for case in product((0.1, 1, 4), (False, True), (40, 1000))]
        for label, column in zip(("log-probs", "dX", "dW"), zip(*table, strict=True), strict=True):
            print(f"{name} {label}: {min(column):.2f} to {max(column):.2f}")
