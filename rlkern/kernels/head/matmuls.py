"""Library matmuls between a chunk of rows and the head, with mixed dtypes.

Every matmul here is an `out=` call, which autocast leaves alone.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

# Head rows converted at a time, so that no second V x H tensor exists.
_BLOCK = 2048
_NEEDS_ALIGNMENT = ("cuda",)


@cache
def _multiplies_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.backends.mkldnn.is_available() and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype that matmuls of `dtype` run in.

    A CPU without bf16 instructions multiplies fp32 many times faster than either 16-bit type. On a
    GPU without them, such as a T4, torch refuses to sum a bf16 matmul into fp32.
    """
    if dtype == torch.bfloat16 and device.type in ("cpu", "cuda"):
        return dtype if _multiplies_bf16(device) else torch.float32
    return torch.float32 if dtype == torch.float16 and device.type == "cpu" else dtype


def _aligned_parts(vocab: int, like: Tensor) -> list[slice]:
    """cuBLAS takes five times as long on a vocabulary that is no multiple of 8, such as GPT-2's."""
    most = vocab - vocab % 8 - 8  # the rest is never a single column
    split = like.device.type in _NEEDS_ALIGNMENT and vocab % 8 and most > 0
    return [slice(most), slice(most, None)] if split else [slice(None)]


def _blocks(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    if weight.dtype == dtype:
        yield from ((rows, weight[rows]) for rows in _aligned_parts(len(weight), weight))
        return
    for start in range(0, len(weight), _BLOCK):
        rows = slice(start, start + _BLOCK)
        yield rows, weight[rows].to(dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
    """out = a b, or out += a b. The sum is kept in the dtype of `out`."""
    if out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=int(add), out=out)
    elif out.is_cuda and out.dtype == torch.float32 and add:
        torch.addmm(out, a, b, out_dtype=torch.float32, out=out)
    elif out.is_cuda and out.dtype == torch.float32:
        torch.mm(a, b, out_dtype=torch.float32, out=out)
    else:
        scratch = a.new_empty(min(len(out), _BLOCK), out.shape[1])
        for rows, part in zip(a.split(_BLOCK), out.split(_BLOCK), strict=True):
            result = torch.mm(rows, b, out=scratch[: len(rows)])
            part.add_(result) if add else part.copy_(result)


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """out = hidden weight^T + bias."""
    for rows, block in _blocks(weight, hidden.dtype):
        if bias is None:
            torch.mm(hidden, block.T, out=out[:, rows])
        else:
            torch.addmm(bias[rows].to(hidden.dtype), hidden, block.T, out=out[:, rows])


def project_back(logits: Tensor, weight: Tensor, out: Tensor) -> None:
    """out = logits weight."""
    for rows, block in _blocks(weight, logits.dtype):
        multiply(logits[:, rows], block, out, add=bool(rows.start))


def project_weight(logits: Tensor, hidden: Tensor, out: Tensor, *, add: bool) -> None:
    """out = logits^T hidden, or out += that."""
    for rows in _aligned_parts(len(out), out):
        multiply(logits[:, rows].T, hidden, out[rows], add=add)
