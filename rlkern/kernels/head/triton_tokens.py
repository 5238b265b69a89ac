"""The head's small steps on each side of its matmuls, a program per token.

    gather  copies the token's hidden state into the chunk, and takes its target's logit in fp32
    spread  scales its row of dX and stores it in the batch's order, and scales its row of X for dW

Each reads and writes a few rows of H values, and stands for about seven of PyTorch's launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.head.contract import TOTAL, Rows, ScoredChunk
from rlkern.kernels.head.gradients import Gradients, Inputs
from rlkern.kernels.triton_launch import launch

BLOCK = tl.constexpr(1024)
_VIEWS = ["targets", "positions", "logprob_grad", "totals", "scale"]  # which start anywhere


@triton.jit(do_not_specialize=["vocab"], do_not_specialize_on_alignment=_VIEWS)
def gather_kernel(
    targets: tl.tensor,
    positions: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    picked: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + index)
    position = index if positions is None else tl.load(positions + index)
    narrow: tl.constexpr = out.dtype.element_ty
    scored, products = (target >= 0) & (target < vocab), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        read = scored & (at < WIDTH)
        x = tl.load(hidden + position * strides[0] + at * strides[1], read, 0.0).to(narrow)
        w = tl.load(weight + target * strides[2] + at * strides[3], read, 0.0).to(narrow)
        tl.store(out + index * WIDTH + at, x, at < WIDTH)
        products += x.to(tl.float32) * w.to(tl.float32)
    logit = tl.sum(products, 0)
    if bias is not None:
        logit += tl.load(bias + target, scored, 0.0).to(narrow).to(tl.float32)
    tl.store(picked + index, logit)


@triton.jit(do_not_specialize_on_alignment=_VIEWS)
def spread_kernel(
    targets: tl.tensor,
    positions: tl.tensor,
    logprob_grad: tl.tensor,
    scale: tl.tensor,
    totals: tl.tensor,
    gain: tl.tensor,
    unscaled: tl.tensor,
    hidden_grad: tl.tensor,
    hidden: tl.tensor,
    scaled: tl.tensor,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    position = index if positions is None else tl.load(positions + index)
    factor = tl.load(logprob_grad + index, tl.load(targets + index) >= 0, 0.0)
    if scale is not None:
        factor *= tl.load(scale)
    factor = factor * -gain / tl.load(totals + index * 5)
    tl.store(factors + index, factor)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        if hidden_grad is not None:
            row = tl.load(unscaled + index * WIDTH + at, at < WIDTH)
            tl.store(hidden_grad + position * WIDTH + at, row * factor, at < WIDTH)
        if scaled is not None:
            row = tl.load(hidden + index * WIDTH + at, at < WIDTH).to(tl.float32)
            tl.store(scaled + index * WIDTH + at, row * factor, at < WIDTH)


def _located(rows: Rows, batch: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The rows' positions in `batch`, or no positions and the part of it that they fill."""
    if isinstance(rows.positions, Tensor):
        return rows.positions, batch
    return None, None if batch is None else batch[rows.positions]


def gather(rows: Rows, inputs: Inputs, narrow: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows' hidden states as `narrow`, and their targets' logits. A bad target gives zeros."""
    (vocab, width), count = inputs.weight.shape, len(rows.targets)
    out = inputs.hidden.new_empty(count, width, dtype=narrow)
    picked = out.new_empty(count, dtype=torch.float32)
    bias = None if inputs.bias is None else inputs.bias.contiguous()
    head = (inputs.weight, bias, inputs.hidden.stride() + inputs.weight.stride())
    source = (rows.targets, *_located(rows, inputs.hidden), *head)
    launch(gather_kernel, count, *source, out, picked, vocab, WIDTH=width)
    return out, picked


def spread(
    rows: Rows,
    chunk: ScoredChunk,
    logprob_grad: Tensor,
    gain: float,
    unscaled: Tensor | None,
    grads: Gradients,
) -> tuple[Tensor | None, Tensor]:
    """Stores v * `unscaled` in `grads.hidden`. Returns v * X, if dW needs it, and v as [n, 1]."""
    count, width = len(rows.targets), chunk.hidden.shape[1]
    scaled = None if grads.weight is None else chunk.hidden.new_empty(count, width)
    factors, (positions, out) = chunk.hidden.new_empty(count, 1), _located(rows, grads.hidden)
    factor = (logprob_grad.contiguous(), grads.scale, chunk.stats[:, TOTAL], gain)
    matrices = (unscaled, out, chunk.hidden, scaled, factors)
    launch(spread_kernel, count, rows.targets, positions, *factor, *matrices, WIDTH=width)
    return scaled, factors
