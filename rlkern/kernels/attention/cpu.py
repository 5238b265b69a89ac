"""The kernels of a decoding step in C++, for float32."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlkern.kernels.attention import reference
from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring

NAME = "C++"
extension: Any = import_module("rlkern._cpu")
_FEW_ROWS = 128  # from here on, the library's matmul repays its repacking of the weights


def _address(tensor: Tensor, dtype: torch.dtype, *shape: int, dense: bool = True) -> int:
    fits = tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape
    if not (fits and (tensor.is_contiguous() or not dense)):
        raise ValueError(
            f"the cpu kernels need a dense {dtype} tensor of shape {shape}, "
            f"not {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.rlkern.linear(x, weight, bias)
    return _linear(x, weight, bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, inputs), batch = weight.shape, x.shape[:-1]
    if batch.numel() > _FEW_ROWS or not weight.is_contiguous():
        return reference.linear(x, weight, bias)
    x, out = x.contiguous(), x.new_empty(*batch, outputs)
    extension.matmul(
        _address(x, torch.float32, *batch, inputs),
        _address(weight, torch.float32, outputs, inputs),
        out.data_ptr(),
        *(batch.numel(), inputs, outputs, torch.get_num_threads(), extension.lanes),
    )
    return out if bias is None else out.add_(bias)


# Not `custom_op`, whose wrappers would take as long as a small matmul.
torch.library.define("rlkern::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("rlkern::linear", "cpu", _linear)
torch.library.register_fake("rlkern::linear", reference.linear)


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scoring: Scoring
) -> Tensor:
    (count, heads, depth), (slots, key_heads, _) = q.shape, cache.keys.shape
    q, k, v = (new if new.stride(2) == 1 else new.contiguous() for new in (q, k, v))
    out, sinks = q.new_empty(q.shape), scoring.sinks
    extension.attend(
        *(
            (_address(new, torch.float32, count, size, depth, dense=False), *new.stride()[:2])
            for new, size in ((q, heads), (k, key_heads), (v, key_heads))
        ),
        *(_address(pool, torch.float32, slots, key_heads, depth) for pool in cache),
        _address(rows.table, torch.int32, *rows.table.shape),
        _address(rows.lines, torch.int64, count),
        _address(rows.positions, torch.int64, count),
        0 if sinks is None else _address(sinks, torch.float32, heads),
        out.data_ptr(),
        *(count, heads, key_heads, depth, rows.table.shape[1], scoring.window, scoring.chunk),
        *(scoring.scale, scoring.softcap, torch.get_num_threads(), extension.lanes),
    )
    return out
