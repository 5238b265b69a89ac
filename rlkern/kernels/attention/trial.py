"""What the split kernel must show on a GPU before the sampler uses it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkern.kernels import trials
from rlkern.kernels.attention import reference, triton, triton_split
from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring

# A table of one span, then one with rows at the edges of spans and a row of longer spans.
_POSITIONS = [(0, 1, 63, 64, 300), (0, 511, 512, 513, 2000, 9000)]
_LONG_TAILED = [4095 // (1 + row % 16) for row in range(128)]


class Shape(NamedTuple):
    """What an attention layer makes the kernel compile for."""

    heads: int
    key_heads: int
    depth: int
    window: int
    chunk: int
    softcap: float
    sinks: bool


def _case(
    shape: Shape, dtype: torch.dtype, positions: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, KeyValues, Rows, Scoring]:
    """The arguments of `attend`. Slots are scattered, and those that are not written hold NaN."""
    count, heads = len(positions), (shape.heads, shape.key_heads, shape.key_heads)
    slots = (1 + torch.randperm(sum(positions) + count)).split([p + 1 for p in positions])
    size = (2, sum(positions) + count + 2, shape.key_heads, shape.depth)
    cache = KeyValues(*torch.full(size, torch.nan, dtype=dtype))
    past = torch.cat([path[:-1] for path in slots])
    cache.write(past, *torch.randn(2, len(past), *size[2:], dtype=dtype))
    table = torch.nn.utils.rnn.pad_sequence(list(slots), batch_first=True).int()
    q, k, v = torch.randn(count, sum(heads), shape.depth, dtype=dtype).split(heads, 1)
    sinks = torch.randn(shape.heads) if shape.sinks else None
    scoring = Scoring(2 * shape.depth**-0.5, shape.window, shape.chunk, shape.softcap, sinks)
    return q, k, v, cache, Rows(table, torch.arange(count), torch.tensor(positions)), scoring


def _fault(shape: Shape, dtype: torch.dtype, positions: Sequence[int]) -> str | None:
    q, k, v, cache, rows, scoring = _case(shape, dtype, positions)
    wide = KeyValues(*(pool.to(torch.float32, copy=True) for pool in cache))
    exact = reference.attend(q, k, v, wide, rows, scoring).flatten(1)
    first, *repeats = (triton_split.attend(q, k, v, cache, rows, scoring) for _ in range(3))
    tolerance = 1e-4 if dtype == torch.float32 else 2**-7
    if not ((first.flatten(1) - exact).norm(dim=1) <= tolerance * exact.norm(dim=1)).all():
        return "its results are wrong on this device"
    if not all(torch.equal(first, repeat) for repeat in repeats):
        return "its results vary on this device"
    pairs = zip(cache, wide, strict=True)
    if not all(torch.allclose(a.float(), b, rtol=0, atol=0, equal_nan=True) for a, b in pairs):
        return "it writes the cache wrongly on this device"
    return None


def objection(device: torch.device, dtype_name: str, layers: list[list[Any]]) -> str | None:
    """Why the split kernel should not serve layers of these shapes; None if it should."""
    dtype, shapes = getattr(torch, dtype_name), [Shape(*layer) for layer in layers]
    torch.manual_seed(0)
    with device:
        faults = (_fault(shape, dtype, positions) for shape in shapes for positions in _POSITIONS)
        if fault := next(filter(None, faults), None):
            return fault
        if device.type == "cuda" and shapes and not any(any(shape[3:]) for shape in shapes):
            case = _case(shapes[0], dtype, _LONG_TAILED)
            split, unsplit = (partial(form.attend, *case) for form in (triton_split, triton))
            return trials.no_gain(device, split, unsplit)
    return None
