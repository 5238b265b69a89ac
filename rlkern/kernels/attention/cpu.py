"""The kernels of a decoding step in C++, for float32."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlkern.kernels.attention import reference
from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring
from rlkern.kernels.tapes import call_native

NAME = "C++"
extension: Any = import_module("rlkern._cpu")
_FEW_ROWS = 128  # from here on, the library's matmul repays its repacking of the weights


def _checked(tensor: Tensor, dtype: torch.dtype, *shape: int, dense: bool = True) -> Tensor:
    fits = tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape
    if not (fits and (tensor.is_contiguous() or not dense)):
        raise ValueError(
            f"the cpu kernels need a dense {dtype} tensor of shape {shape}, "
            f"not {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, inputs), batch = weight.shape, x.shape[:-1]
    if batch.numel() > _FEW_ROWS or not weight.is_contiguous():
        return reference.linear(x, weight, bias)
    out = x.new_empty(*batch, outputs)
    call_native(
        extension.matmul,
        _checked(x.contiguous(), torch.float32, *batch, inputs),
        _checked(weight, torch.float32, outputs, inputs),
        *(out, batch.numel(), inputs, outputs, torch.get_num_threads(), extension.lanes),
    )
    return out if bias is None else out.add_(bias)


def rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """PyTorch's, which on a CPU is six kernels."""
    if (
        weight is None
        or eps is None
        or len(shape) > 1
        or {x.dtype, weight.dtype} != {torch.float32}
    ):
        return torch.ops.aten.rms_norm.default.decompose(x, shape, weight, eps)
    out, (size,) = x.new_empty(x.shape), shape
    call_native(
        extension.rms_norm,
        _checked(x.contiguous(), torch.float32, *x.shape[:-1], size),
        *(
            _checked(weight, torch.float32, size),
            out,
            x.numel() // size,
            size,
            eps,
            extension.lanes,
        ),
    )
    return out


def attend(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rows: Rows, scoring: Scoring
) -> Tensor:
    (count, heads, depth), (slots, key_heads, _) = q.shape, cache.keys.shape
    q, k, v = (new if new.stride(2) == 1 else new.contiguous() for new in (q, k, v))
    out, sinks = q.new_empty(q.shape), scoring.sinks
    call_native(
        extension.attend,
        *(
            (_checked(new, torch.float32, count, size, depth, dense=False), *new.stride()[:2])
            for new, size in ((q, heads), (k, key_heads), (v, key_heads))
        ),
        *(_checked(pool, torch.float32, slots, key_heads, depth) for pool in cache),
        _checked(rows.table, torch.int32, *rows.table.shape),
        _checked(rows.lines, torch.int64, count),
        _checked(rows.positions, torch.int64, count),
        0 if sinks is None else _checked(sinks, torch.float32, heads),
        *(out, count, heads, key_heads, depth, rows.table.shape[1], scoring.window, scoring.chunk),
        *(scoring.scale, scoring.softcap, torch.get_num_threads(), extension.lanes),
    )
    return out
