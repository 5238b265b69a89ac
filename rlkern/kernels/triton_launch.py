"""Launching a kernel, and giving autograd the derivative that a kernel returned.

Kernels loop with `while`, because Triton 3.6's interpreter cannot run `range` on a run-time bound
under NumPy 2.4. Lengths and hyper-parameters are run-time arguments, so nothing recompiles.
"""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

# For `maxnreg`. With no cap of its own, the assembler spills a few registers to fit one more block.
REGISTERS = 128


def interpreted() -> bool:
    """The interpreter's bf16 matmuls are wrong, so kernels widen their operands there."""
    return bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, programs: int, /, *args: Any, **options: Any) -> None:
    if programs:
        # Triton launches on the current device, whichever one holds the tensors.
        with torch.cuda.device(args[0].device) if args[0].is_cuda else nullcontext():
            kernel[(programs,)](*args, **options)


class WithDerivative(torch.autograd.Function):
    """Makes `value` a function of `source`. `value` broadcasts against `derivative`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor, derivative: Tensor) -> Tensor:
        ctx.save_for_backward(derivative)
        ctx.shape = source.shape
        return value.view_as(value)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return (upstream * ctx.saved_tensors[0]).reshape(ctx.shape), None, None
