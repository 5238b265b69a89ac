"""out = total * scale, rounded to the dtype of `out`, for a scale that is on the device.

It reads and writes V x H values once. PyTorch's kernel for mixed dtypes takes over twice as long.
"""

import triton
import triton.language as tl
from torch import Tensor

from rlkern.kernels.triton_launch import launch

_BLOCK = 4096


@triton.jit(do_not_specialize=["count"])
def scale_kernel(
    total: tl.tensor, scale: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at, factor = start + tl.arange(0, BLOCK), tl.load(scale).to(tl.float32)
    if start + BLOCK <= count:  # a mask would rule out 128-bit loads
        tl.store(out + at, tl.load(total + at) * factor)
    else:
        tl.store(out + at, tl.load(total + at, at < count) * factor, at < count)


def scale_into(total: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    """Both are contiguous, and may be the same tensor."""
    count = total.numel()
    programs = triton.cdiv(count, _BLOCK)
    launch(scale_kernel, programs, total, scale, out, count, BLOCK=_BLOCK, num_warps=8)
    return out
