"""Chooses the fastest kernel that gives the reference's results on this device, in this dtype."""

import logging
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from rlkern.kernels.packed_attention.blocked import Blocked, CpuFlash, MemoryEfficient
from rlkern.kernels.packed_attention.contract import Kernel, Layout, Scoring
from rlkern.kernels.packed_attention.flash import FlashAttn, TorchFlash
from rlkern.kernels.tensors import score_dtype

_log = logging.getLogger(__name__)
# Spans with more keys than queries show a causal mask that is aligned to the wrong corner.
_QUERIES, _KEYS, _WINDOW = (40, 1, 130), (40, 41, 150), 24


def candidates(device: torch.device, softcap: bool) -> list[Kernel]:
    if device.type != "cuda":
        return [CpuFlash()] if device.type == "cpu" and not softcap else []
    installed: list[Kernel] = [FlashAttn()] if find_spec("flash_attn") else []
    return installed if softcap else [*installed, TorchFlash(), MemoryEfficient()]


def _results(
    kernel: Kernel, inputs: list[Tensor], layout: Layout, scoring: Scoring
) -> list[Tensor]:
    grad, q, k, v = inputs
    out, lse = kernel.forward(q, k, v, layout, scoring)
    sums = k.new_zeros(2, *k.shape, dtype=score_dtype(k.dtype))
    return [out, lse, kernel.backward(grad, q, k, v, out, lse, layout, scoring, sums), *sums]


@cache
def select(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int, int],
    window: bool = False,
    softcap: bool = False,
) -> Kernel:
    """`shape` is the heads, the key heads and their size. Any failure selects the next kernel."""
    heads, key_heads, size = shape
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(sum(_QUERIES), count, size, generator=generator, device="cpu").to(device, dtype)
        for count in (heads, heads, key_heads, key_heads)
    ]
    paths = [*range(40), *range(41), *range(20), *range(41, 171)]
    layout = Layout.of(torch.tensor(paths, device=device), _QUERIES, _KEYS)
    scoring = Scoring(0.8 * size**-0.5, _WINDOW * window, 1.0 * softcap)
    tolerance = 1e-2 if device.type == "cuda" or dtype.itemsize < 4 else 1e-4  # allows for TF32
    with torch.autocast(device.type, enabled=False):
        exact = _results(Blocked(), [x.to(score_dtype(dtype)) for x in inputs], layout, scoring)
        for kernel in candidates(device, softcap):
            try:
                pairs = zip(_results(kernel, inputs, layout, scoring), exact, strict=True)
                if all(
                    a.shape == b.shape and (a - b).norm() <= tolerance * b.norm() for a, b in pairs
                ):
                    return kernel
                _log.info("%s gives wrong results on %s in %s", kernel.name, device, dtype)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a broken installation can raise anything
                _log.info("%s does not run on %s in %s: %r", kernel.name, device, dtype, error)
    return Blocked()
