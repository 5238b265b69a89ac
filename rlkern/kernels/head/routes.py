"""Which kernels `backend="auto"` uses on a GPU, from recorded measurements.

routes.json maps a card's name to the winners at a few hidden sizes; the GPU check prints it. A
card that is not listed gets library matmuls. A route depends on the head's width and never on
the batch, so two calls on one model do the same arithmetic.
"""

import json
import math
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rlkern.kernels import backends
from rlkern.options import InputError


class Tile(NamedTuple):
    """The launch shape of the Triton matmul."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


DEFAULT_TILE = Tile(128, 128, 64, 8, 4)
# What the GPU check tries. Tiles of 128 x 256 spill registers.
CANDIDATE_TILES = (DEFAULT_TILE, Tile(128, 128, 64, 8, 3))


class Route(NamedTuple):
    rows: str  # the back end of the row kernels
    tile: Tile | None  # of the Triton matmul; None for the library's


@cache
def _table(path: str) -> dict[str, list[tuple[int, Route]]]:
    def entry(hidden: int, rows: str, tile: list[int] | None, **_: Any) -> tuple[int, Route]:
        if rows not in ("triton", "cuda"):
            raise ValueError(f"rows must be triton or cuda, not {rows!r}")
        return hidden, Route(rows, Tile(*tile) if tile else None)

    try:
        cards = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        return {card: [entry(**record) for record in records] for card, records in cards.items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a routing table: {error}") from None


def _recorded(card: str, width: int | None) -> Route | None:
    """The route measured nearest to `width` on this card."""
    path = os.environ.get("RLKERN_ROUTES") or str(Path(__file__).with_name("routes.json"))
    entries = _table(path).get(card)
    if not entries:
        return None
    return min(entries, key=lambda entry: abs(math.log(entry[0] / (width or entry[0]))))[1]


def choose(
    backend: str, device: torch.device, dtype: torch.dtype, width: int | None = None
) -> Route:
    """`width` is H, for calls that have a matmul. A record counts only where it can serve."""
    name = backends.choose(backend, device, dtype)
    fusable = width is None or (dtype == torch.bfloat16 and width % 8 == 0)
    if name == "triton-product" and not fusable:
        reason = "it needs bfloat16 and a hidden size that is a multiple of 8"
        raise InputError(f"backend={name!r} cannot run: {reason}")
    on_gpu = backend == "auto" and device.type == "cuda"
    if record := _recorded(backends.card(device)[0], width) if on_gpu else None:
        rows = name if backends.obstacle(record.rows, device, dtype) else record.rows
        return Route(rows, record.tile if fusable and name == "triton" else None)
    return Route(name, DEFAULT_TILE if name == "triton-product" else None)
