"""Times each way of scoring a chunk on this GPU, and gives the winners as a routing table.

The backward matmuls are the same on every route, so only the forward step is compared.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.grid import GPU_HEADS
from rlkern.cli.bench.cases import Case, Data
from rlkern.cli.bench.measure import interleaved
from rlkern.kernels import head
from rlkern.kernels.head import matmuls, triton_matmul
from rlkern.kernels.head.contract import LOGPROB, Transform
from rlkern.kernels.head.routes import candidate_tiles

TOLERANCE = 1e-3  # a tile with a larger log-prob error against float64 cannot win


def measure(case: Case, device: torch.device, row_backends: tuple[str, ...]) -> dict[str, Any]:
    data = Data(case, device)
    hidden, weight = data.hidden.detach().flatten(0, 1), data.weight.detach()
    targets, exact = data.targets.flatten(), data.exact()[0]
    picked, transform = (weight[targets].float() * hidden).sum(1), Transform.of(1, case.softcap, 1)
    block = hidden.new_empty(len(hidden), case.vocab + -case.vocab % 64)[:, : case.vocab]

    def library(name: str) -> torch.Tensor:
        matmuls.project(hidden, weight, None, block)
        rows = head.select_rows(name, device, hidden.dtype)
        return rows.score(block, targets, picked, transform, exponentiate=True)

    fused = partial(
        triton_matmul.score, hidden, weight, None, targets, picked, transform, block, "factored"
    )
    steps: dict[str, Callable[[], Any]] = {name: partial(library, name) for name in row_backends}
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9
    tiles = {str(list(tile)): tile for tile in candidate_tiles(major)}
    errors: dict[str, Any] = {}
    for name, tile in tiles.items():
        try:
            errors[name] = (fused(tile)[: len(exact), LOGPROB] - exact).abs().max().item()
        except Exception as error:  # such as a tile that needs more shared memory than there is
            errors[name] = f"{type(error).__name__}: {error}"[:200]
        else:
            if errors[name] <= TOLERANCE:
                steps[name] = partial(fused, tile)
    steps["bare"] = partial(matmuls.project, hidden, weight, None, block)
    interleaved(steps, device, 1)
    seconds = interleaved(steps, device, 9)
    best = min((name for name in seconds if name != "bare"), key=seconds.__getitem__)
    return {
        "hidden": case.hidden,
        "rows": min(row_backends, key=seconds.__getitem__),
        "tile": list(tiles[best]) if best in tiles else None,
        "seconds": seconds,
        "errors": errors,
    }


def route_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    for hidden, vocab, softcap in GPU_HEADS:
        yield measure(Case(4096, hidden, vocab, softcap=softcap), device, ("triton", "cuda"))
