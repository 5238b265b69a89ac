"""Which kernels `backend="auto"` uses for a head.

In order: the table that RLKERN_ROUTES names, what this process has pinned, what the tuner has
cached for this machine, and else the library's matmuls with Triton's row kernels. A route depends
on the head and never on the batch, so two calls on one model do the same arithmetic.
"""

import json
import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rlkern.kernels import backends, trials
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.options import InputError


class Tile(NamedTuple):
    """The launch shape of the Triton matmul."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    persistent: bool = False  # a program a multiprocessor, for sm_90 and later


DEFAULT_TILE = Tile(128, 128, 64, 8, 4)
# What the tuner tries, by major compute capability. Each fits those cards' registers and shared
# memory. Before 9, the persistent matmul's loads cannot run ahead of its products.
FUSED_TILES = (DEFAULT_TILE, Tile(128, 128, 64, 8, 3))
PERSISTENT_TILES = {
    9: [Tile(128, columns, 64, 8, n, True) for columns, n in ((128, 4), (256, 3), (256, 4))],
    10: [Tile(128, 128, 64, 4, 4, True)],  # with 8 warps, Triton cannot compile a softcap
    12: [Tile(128, 128, 64, 8, 3, True)],
}


def candidate_tiles(major: int) -> list[Tile]:
    return [*FUSED_TILES, *PERSISTENT_TILES.get(major, [])]


class Shape(NamedTuple):
    """All about a head that changes which kernels are compiled for it."""

    hidden: int
    vocab: int
    dtype: str = "bfloat16"
    capped: bool = False
    biased: bool = False

    @staticmethod
    def of(inputs: Inputs, dtype: torch.dtype, transform: Transform) -> "Shape":
        (vocab, hidden), name = inputs.weight.shape, str(dtype).removeprefix("torch.")
        return Shape(hidden, vocab, name, bool(transform.inner), inputs.bias is not None)

    @property
    def fusable(self) -> bool:
        return self.dtype == "bfloat16" and self.hidden % 8 == 0

    def __str__(self) -> str:
        notes = [self.dtype, *["softcap"] * self.capped, *["bias"] * self.biased]
        return f"{self.hidden} x {self.vocab}, {', '.join(notes)}"


class Route(NamedTuple):
    rows: str  # the back end of the row kernels
    tile: Tile | None = None  # of the Triton matmul; None for the library's
    divergence: bool = False  # whether `distill_loss` uses Triton's kernel
    tokens: bool = False  # whether Triton's token kernels do the small steps around the matmuls

    @staticmethod
    def parse(
        rows: str, tile: Any = None, divergence: bool = False, tokens: bool = False
    ) -> "Route":
        """From JSON's values."""
        return Route(rows, Tile(*tile) if tile else None, bool(divergence), bool(tokens))

    def __str__(self) -> str:
        matmul = f"{self.rows} rows"
        if self.tile:
            kind = "persistent" if self.tile.persistent else "fused"
            matmul = f"{kind} matmul {list(self.tile[:5])}"
        return matmul + ", Triton's divergence" * self.divergence + ", token kernels" * self.tokens


_PINNED: dict[Shape, Route | None] = {}


def pin(shape: Shape, route: Route | None) -> None:
    """Fixes the route of such heads for this process. None is the untuned route."""
    _PINNED[shape] = route


def tuning_is_off() -> bool:
    return os.environ.get("RLKERN_TUNE") == "0"


@cache
def cache_folder(device: torch.device) -> Path:
    """Has a file for each tuned `Shape`. Its name changes with the card, libraries and source."""
    patterns = ("head/*.py", "losses/triton*.py", "triton*.py")
    sources = [file for pattern in patterns for file in Path(__file__).parents[1].glob(pattern)]
    return trials.cache_path("routes", device, sources)


def cache_file(device: torch.device, shape: Shape) -> Path:
    return cache_folder(device) / f"{'-'.join(map(str, shape))}.json"


def all_cached(device: torch.device) -> dict[Shape, Route]:
    found = {}
    for file in sorted(cache_folder(device).glob("*.json")):
        with suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads(file.read_text())
            found[Shape(*record["shape"])] = Route.parse(*record["route"])
    return found


def cached(device: torch.device, shape: Shape) -> Route | None:
    return all_cached(device).get(shape)


@cache
def _table(path: str) -> dict[str, list[tuple[int, Route]]]:
    def entry(hidden: int, rows: str, tile: list[int] | None, **more: Any) -> tuple[int, Route]:
        if rows not in ("triton", "cuda"):
            raise ValueError(f"rows must be triton or cuda, not {rows!r}")
        return hidden, Route.parse(
            rows, tile, more.get("divergence", False), more.get("tokens", False)
        )

    try:
        cards = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        return {card: [entry(**record) for record in records] for card, records in cards.items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a routing table: {error}") from None


def listed(device: torch.device, shape: Shape | None) -> Route | None:
    """The route nearest to this width in the table of RLKERN_ROUTES, if it lists this card."""
    path = os.environ.get("RLKERN_ROUTES")
    entries = _table(path).get(backends.card(device)[0]) if path and device.type == "cuda" else None
    if not entries or not shape:
        return entries[0][1] if entries else None
    return min(entries, key=lambda entry: abs(math.log(entry[0] / shape.hidden)))[1]


def _recorded(device: torch.device, shape: Shape | None) -> Route | None:
    if (route := listed(device, shape)) or not shape:
        return route
    if shape not in _PINNED and device.type == "cuda" and not tuning_is_off():
        pin(shape, cached(device, shape))  # so another process's tuning changes nothing here
    return _PINNED.get(shape)


def choose(
    backend: str, device: torch.device, dtype: torch.dtype, shape: Shape | None = None
) -> Route:
    """`shape` is given by calls that have a matmul. A record counts only where it can serve."""
    name, fusable = backends.choose(backend, device, dtype), shape is None or shape.fusable
    if name == "triton-product" and not fusable:
        reason = "it needs bfloat16 and a hidden size that is a multiple of 8"
        raise InputError(f"backend={name!r} cannot run: {reason}")
    if record := _recorded(device, shape) if backend == "auto" else None:
        rows = name if backends.obstacle(record.rows, device, dtype) else record.rows
        if backends.obstacle("triton", device, dtype):
            return Route(rows)
        if record.tile and fusable:  # only Triton's rows read fp16 logits and write bf16
            return record._replace(rows="triton")
        return record._replace(rows=rows, tile=None)
    return Route(name, DEFAULT_TILE if name == "triton-product" else None)
