"""The head of `distill_loss`, and the choice of its row kernel.

`divergence(student, teacher, transform, teacher_transform, beta, scale)` takes two [n, V] blocks
of logits with the same dtype and strides. It returns [n, 2]: `objectives.distillation.divergence`
and the student's entropy. Unless `scale` is 0, it overwrites `student` with `scale` times the
divergence's derivative in `Transform.level`, times the softcap's slope.
"""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from rlkern.kernels import backends
from rlkern.kernels.head import native, routes
from rlkern.kernels.head.contract import HeadKernel, Rows, Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.rowwise import FormulaHead, RowwiseHead, Slab, Teacher
from rlkern.objectives.distillation import divergence
from rlkern.options import InputError

_OUTPUTS = ("divergences", "entropy")
_FP16_SCALE = 256.0  # keeps the derivatives of unlikely ids above fp16's smallest number


class DistillHead(RowwiseHead):
    def __init__(
        self,
        inputs: Inputs,
        dtype: torch.dtype,
        transform: Transform,
        teacher: Teacher,
        beta: float,
        kernel: Callable[..., Tensor],
    ) -> None:
        super().__init__(inputs, dtype, transform, teacher, _OUTPUTS)
        self.kernel, self.settings = kernel, (transform, teacher.transform, beta)

    def _row_losses(
        self, rows: Rows, logits: Tensor, teacher_logits: Tensor, derive: bool
    ) -> tuple[Tensor, Tensor]:
        scale = _FP16_SCALE if self.dtype == torch.float16 else 1.0
        results = self.kernel(logits, teacher_logits, *self.settings, scale if derive else 0.0)
        return results, results.new_full((len(results),), self.transform.gain / scale)


def select(
    backend: str,
    inputs: Inputs,
    dtype: torch.dtype,
    transform: Transform,
    teacher: Teacher,
    beta: float,
) -> HeadKernel:
    """On a GPU, `auto` takes Triton's kernel once the tuner has checked it there."""
    if backend in ("cuda", "triton-product"):
        raise InputError(f"backend={backend!r} cannot serve distill_loss; use 'triton'")
    device = inputs.hidden.device
    name = backends.choose(backend, device, dtype)
    route = routes.choose(backend, device, dtype, routes.Shape.of(inputs, dtype, transform))
    if backend == "triton" or route.divergence:
        kernel = import_module("rlkern.kernels.head.triton_divergence").divergence
        return DistillHead(inputs, dtype, transform, teacher, beta, kernel)
    if name == "cpu":
        return DistillHead(inputs, dtype, transform, teacher, beta, native.divergence)

    def formula(slab: Slab) -> tuple[Tensor, Tensor]:
        return divergence(slab.logits, slab.teacher_logits, beta)

    return FormulaHead(inputs, dtype, transform, teacher, _OUTPUTS, formula)
