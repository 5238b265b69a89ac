"""`divergence` of `rlkern.kernels.head.distill`: a program per pair of rows, in three passes.

Softcaps and `beta` are run-time branches, so the one binary that the tuner checks serves them all.
Logarithms are in bits until a result is written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.triton_rows import TILE, block_columns, load_block, store_block
from rlkern.kernels.triton_launch import launch
from rlkern.kernels.triton_math import LN2, LOG2E, softcap

LOWEST = tl.constexpr(-1e4 * LOG2E.value)  # stands for -inf, so that its product with 0 is 0


@triton.jit
def _levels(side: tl.tuple, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    row, vocab, inner, _outer = side
    level = load_block(row, block, vocab, BLOCK)
    if inner != 0:
        level, _slope = softcap(level, inner, True)
        level = tl.where(block_columns(block, BLOCK) < vocab, level, float("-inf"))
    return level


@triton.jit
def _bits(level: tl.tensor, top: tl.tensor, outer: tl.tensor) -> tl.tensor:
    exponent = (level - top) * (outer * LOG2E)
    return tl.where(exponent < LOWEST, LOWEST, exponent)  # not `maximum`, which drops NaN


@triton.jit
def _normalizer(side: tl.tuple, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest level, and the log of the sum of exponentials about it."""
    tops, totals = tl.full((BLOCK // 8,), -1e30, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    block = 0
    while block * BLOCK < side[1]:
        level = _levels(side, block, BLOCK)
        raised = tl.maximum(tops, tl.max(level, 1))
        totals *= tl.exp2(_bits(tops, raised, side[3]))
        totals += tl.sum(tl.exp2(_bits(level, raised[:, None], side[3])), 1)
        tops = raised
        block += 1
    top = tl.max(tops, 0)
    return top, tl.log2(tl.sum(totals * tl.exp2(_bits(tops, top, side[3])), 0))


@triton.jit
def _log_mixture(log_q: tl.tensor, log_p: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """What both are compared with: q for a `beta` of 0, p for 1, and else their mixture."""
    log_m = tl.where(beta == 0, log_q, log_p)
    if (beta > 0) & (beta < 1):
        log_m = tl.log2(tl.maximum((1 - beta) * tl.exp2(log_q) + beta * tl.exp2(log_p), 1e-37))
    return log_m


@triton.jit
def divergence_kernel(
    logits: tl.tensor,
    teacher_logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    results: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    teacher_inner: tl.tensor,
    teacher_outer: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    student = (logits + index * stride, vocab, inner, outer)
    teacher = (teacher_logits + index * stride, vocab, teacher_inner, teacher_outer)
    top, log_total = _normalizer(student, BLOCK)
    teacher_top, teacher_log_total = _normalizer(teacher, BLOCK)

    of_q, of_p = tl.zeros((BLOCK // 8,), tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    entropy = tl.zeros((BLOCK // 8,), tl.float32)
    block = 0
    while block * BLOCK < vocab:
        log_q = _bits(_levels(student, block, BLOCK), top, outer) - log_total
        log_p = _bits(_levels(teacher, block, BLOCK), teacher_top, teacher_outer)
        log_p -= teacher_log_total
        q, log_m = tl.exp2(log_q), _log_mixture(log_q, log_p, beta)
        of_q += tl.sum(q * (log_q - log_m), 1)
        of_p += tl.sum(tl.exp2(log_p) * (log_p - log_m), 1)
        entropy -= tl.sum(q * log_q, 1)
        block += 1
    # The loss is a KL(q || m) + b KL(p || m).
    a, b = tl.where(beta == 1, 1.0, 1 - beta), tl.where(beta == 0, 1.0, beta)
    student_kl = tl.sum(of_q, 0)
    tl.store(results + 2 * index, (a * student_kl + b * tl.sum(of_p, 0)) * LN2)
    tl.store(results + 2 * index + 1, tl.sum(entropy, 0) * LN2)

    tl.debug_barrier()  # every thread has read the row
    block = 0
    while (block * BLOCK < vocab) & (scale != 0):
        level = _levels(student, block, BLOCK)
        log_q = _bits(level, top, outer) - log_total
        log_p = _bits(_levels(teacher, block, BLOCK), teacher_top, teacher_outer)
        log_p -= teacher_log_total
        q = tl.exp2(log_q)
        if beta == 0:
            grad = q - tl.exp2(log_p)
        else:
            grad = q * (log_q - _log_mixture(log_q, log_p, beta) - student_kl) * (a * LN2)
        if inner != 0:
            grad *= tl.maximum(1.0 - level * level, 0.0)
        store_block(student[0], block, vocab, grad * scale, BLOCK)
        block += 1


def divergence(
    student: Tensor,
    teacher: Tensor,
    transform: Transform,
    teacher_transform: Transform,
    beta: float,
    scale: float,
) -> Tensor:
    results = student.new_empty(len(student), 2, dtype=torch.float32)
    rows = (student, teacher, student.stride(0), student.shape[1], results)
    settings = (*transform, *teacher_transform, float(beta), scale)
    launch(divergence_kernel, len(student), *rows, *settings, **TILE)
    return results
