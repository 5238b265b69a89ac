"""The kernels of a decoding step in C++."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlkern.kernels.attention import reference
from rlkern.kernels.attention.reference import KeyValues, Rows

_FEW_ROWS = 128  # from here on, the library's product repays its repacking of the weights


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
    """rlkern.kernels.attention.reference in C++, for float32."""

    def __init__(self) -> None:
        self.module: Any = import_module("rlkern._cpu")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (outputs, inputs), rows = weight.shape, x.shape[:-1].numel()
        if rows > _FEW_ROWS or not weight.is_contiguous():
            return reference.linear(x, weight, bias)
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
