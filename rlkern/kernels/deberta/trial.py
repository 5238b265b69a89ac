"""What attention in wide blocks must show on a GPU before the encoder uses it."""

from functools import partial

import torch

from rlkern.kernels import trials
from rlkern.kernels.deberta import reference
from rlkern.kernels.deberta.reference import Packing, Positions, tiles
from rlkern.kernels.head.routes import tuning_is_off


def passes(device: torch.device, heads: int, depth: int, reach: int) -> bool:
    """For Triton in fp16. Wide blocks spill registers on other cards, and with deeper heads."""
    fits = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    tried = fits and depth <= 64 and not tuning_is_off()
    return tried and not trials.verdict(objection, device, heads, depth, reach)


def objection(device: torch.device, heads: int, depth: int, reach: int) -> str | None:
    from rlkern.kernels.deberta import triton

    torch.manual_seed(0)
    lengths = [min(length, reach) for length in (1, 33, 64, 65, 100, 300, reach)]
    lengths *= 10 if device.type == "cuda" else 1
    work = torch.from_numpy(tiles(lengths)).to(device)
    packing, spread = Packing(lengths, work, work[:0]), depth**-0.25
    guarded = torch.full((sum(lengths) + 128, 3, heads, depth), torch.nan).to(device, torch.half)
    q, k, v = guarded[64:-64].normal_(0, spread).unbind(1)
    tables = guarded.new_empty(2, heads, 2 * reach + 1, depth).normal_(0, spread)
    inputs = q.float(), k.float(), v.float(), Positions(*tables.float()), packing
    exact = reference.attend(*inputs, first_only=False).flatten(1)
    proven = partial(triton.attend, q, k, v, Positions(*tables), packing, first_only=False)
    wide = partial(proven, wide=True)
    if not ((wide().flatten(1) - exact).norm(dim=1) <= 2**-8 * exact.norm(dim=1)).all():
        return "its results are wrong on this device"
    return trials.no_gain(device, wide, proven)
