"""The C++ and CUDA row kernels. Every tensor is checked before its address is handed over."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlkern.kernels.head.contract import Transform, row_layout

# Op and Dtype in csrc/job.h.
_SCORE, _EXPONENTIATE, _GRADIENT = range(3)
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class NativeKernels:
    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.module: Any = import_module(f"rlkern._{device_type}")

    def score(
        self,
        logits: Tensor,
        targets: Tensor,
        picked: Tensor,
        transform: Transform,
        *,
        exponentiate: bool = False,
    ) -> Tensor:
        stats = picked.new_empty(len(targets), 5)
        op, out = (_EXPONENTIATE, logits) if exponentiate else (_SCORE, None)
        self._run(op, logits, out, transform, targets, picked, stats, None, None)
        return stats

    def gradient(
        self,
        logits: Tensor,
        targets: Tensor,
        picked: Tensor,
        transform: Transform,
        stats: Tensor,
        logprob_grad: Tensor,
        entropy_grad: Tensor,
        out: Tensor,
    ) -> None:
        grads = logprob_grad.contiguous(), entropy_grad.contiguous()
        self._run(_GRADIENT, logits, out, transform, targets, picked, stats, *grads)

    def _run(
        self,
        op: int,
        logits: Tensor,
        out: Tensor | None,
        transform: Transform,
        targets: Tensor,
        picked: Tensor,
        stats: Tensor,
        logprob_grad: Tensor | None,
        entropy_grad: Tensor | None,
    ) -> None:
        rows, vocab = logits.shape[:-1].numel(), logits.shape[-1]
        if rows == 0:
            return

        def address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
            if tensor is None:
                return 0
            dense = tensor.is_contiguous() or (
                (tensor is logits or tensor is out) and (tensor.stride(-1) == 1 or vocab == 1)
            )
            fits = tensor.dtype == dtype and tensor.shape == shape and dense
            placed = tensor.device == logits.device and tensor.device.type == self.device_type
            if not (fits and placed and tensor.data_ptr()):
                raise ValueError(
                    f"the {self.device_type} kernels need a dense {dtype} tensor of shape {shape}, "
                    f"not {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
                )
            return tensor.data_ptr()

        job = self.module.Job(
            op,
            _DTYPES[logits.dtype],
            rows,
            vocab,
            address(logits, logits.dtype, *logits.shape),
            *row_layout(logits),
            address(out, logits.dtype, rows, vocab),
            0 if out is None else out.stride(0),
            address(targets, torch.int64, rows),
            address(picked, torch.float32, rows),
            address(stats, torch.float32, rows, 5),
            address(logprob_grad, torch.float32, rows),
            address(entropy_grad, torch.float32, rows),
            *transform,
        )
        if logits.is_cuda:
            with torch.cuda.device(logits.device):
                self.module.run(job, logits.device.index, torch.cuda.current_stream().cuda_stream)
        else:
            self.module.run(job, torch.get_num_threads(), self.module.lanes)


def divergence(
    student: Tensor,
    teacher: Tensor,
    transform: Transform,
    teacher_transform: Transform,
    beta: float,
    scale: float,
) -> Tensor:
    """The CPU's form of the kernel that `distill` describes."""
    layouts = {(t.shape, t.stride(), t.dtype, t.device.type) for t in (student, teacher)}
    if len(layouts) > 1 or not student.is_cpu or student.stride(1) != 1:
        raise ValueError(f"the cpu kernels need two dense blocks of one layout, not {layouts}")
    module, results = import_module("rlkern._cpu"), student.new_empty(len(student), 2).float()
    blocks = (*student.shape, student.data_ptr(), teacher.data_ptr(), student.stride(0))
    settings = (*transform, *teacher_transform, beta, scale, torch.get_num_threads(), module.lanes)
    module.divergence(_DTYPES[student.dtype], *blocks, results.data_ptr(), *settings)
    return results
