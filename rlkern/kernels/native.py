"""The C++ and CUDA row kernels. This is the only file that hands addresses to compiled code."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlkern.kernels import decoding
from rlkern.kernels.decoding import KeyValues, Rows
from rlkern.kernels.interface import Transform, row_layout

# Op and Dtype in csrc/job.h.
_SCORE, _EXPONENTIATE, _GRADIENT = range(3)
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_FEW_ROWS = 128  # from here on, the library's product repays its repacking of the weights


def large_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`new_empty` for buffers whose page faults would otherwise cost a CPU as much as a product."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu and tensor.nbytes >= 1 << 23:
        with suppress(ImportError):
            import_module("rlkern._cpu").prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def keep_freed_memory() -> None:
    """For a process that allocates the same buffers at every step."""
    with suppress(ImportError):
        import_module("rlkern._cpu").keep_freed_memory()


def _cpu_address(tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    if not (
        tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()
    ):
        raise ValueError(
            f"the cpu kernels need a dense {dtype} tensor of shape {shape}, "
            f"not {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


class CpuDecoding:
    """rlkern.kernels.decoding in C++, for float32."""

    def __init__(self) -> None:
        self.module: Any = import_module("rlkern._cpu")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (outputs, inputs), rows = weight.shape, x.shape[:-1].numel()
        if rows > _FEW_ROWS or not weight.is_contiguous():
            return decoding.linear(x, weight, bias)
        x, out = x.contiguous(), x.new_empty(*x.shape[:-1], outputs)
        self.module.product(
            _cpu_address(x, torch.float32, *x.shape[:-1], inputs),
            _cpu_address(weight, torch.float32, outputs, inputs),
            out.data_ptr(),
            *(rows, inputs, outputs, torch.get_num_threads(), self.module.lanes),
        )
        return out if bias is None else out.add_(bias)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scale: float
    ) -> Tensor:
        (count, heads, depth), (slots, key_heads, _) = q.shape, cache.keys.shape
        cache.write(rows.slots, k, v)
        q, out = q.contiguous(), q.new_empty(q.shape)
        self.module.paged(
            _cpu_address(q, torch.float32, count, heads, depth),
            *(_cpu_address(own, torch.float32, slots, key_heads, depth) for own in cache),
            _cpu_address(rows.table, torch.int32, *rows.table.shape),
            *(_cpu_address(own, torch.int64, count) for own in (rows.lines, rows.positions)),
            out.data_ptr(),
            *(count, heads, key_heads, depth, rows.table.shape[1], scale),
            *(torch.get_num_threads(), self.module.lanes),
        )
        return out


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
