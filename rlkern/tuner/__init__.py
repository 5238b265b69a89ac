"""Lets the head's kernels prove themselves on the user's card, and keeps the fastest.

Each candidate is checked in a child process of its own, and those that pass are timed in one
more. Whatever goes wrong there leaves the untuned route. A loss call only reads the result.
"""

import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rlkern.kernels import backends, trials
from rlkern.kernels.head import routes
from rlkern.kernels.head.routes import Route, Shape
from rlkern.tuner import trial

GAIN = 1.05  # how much faster a whole call must be
SECONDS = 55.0
_CHECKS = 0.7  # the share of the time that the checks may take

Record = dict[str, Any]  # a route, and the machine on which it holds, as JSON


class Report(NamedTuple):
    route: Route
    verdicts: dict[str, str]  # by candidate: its time, or why it is out
    complete: bool  # whether the timing ran and memory sufficed, so that it is worth keeping


def shape_of(linear: Any, dtype: torch.dtype, softcap: float | None) -> Shape:
    """Of a head that is an `nn.Linear`, and is multiplied in `dtype`."""
    name, biased = str(dtype).removeprefix("torch."), linear.bias is not None
    return Shape(linear.in_features, linear.out_features, name, softcap is not None, biased)


def candidates(device: torch.device, shape: Shape) -> list[Route]:
    """The routes that this device might run, apart from the untuned one."""
    dtype = getattr(torch, shape.dtype)
    if device.type != "cuda" or backends.obstacle("triton", device, dtype):
        return []
    tiles = routes.candidate_tiles(torch.cuda.get_device_capability(device)[0])
    found = [Route("triton", tile) for tile in tiles if shape.fusable]
    found += [Route("triton", divergence=True), Route("triton", tokens=True)]
    return found if backends.obstacle("cuda", device, dtype) else [Route("cuda"), *found]


def measure(
    device: torch.device,
    shape: Shape,
    tried: list[Route],
    seconds: float = SECONDS,
    objection: Callable[..., str | None] = trial.objection,
    timings: Callable[..., list[float | None]] = trial.timings,
) -> Report:
    """Checks and times `tried` against the untuned route, in at most `seconds`."""
    end = time.monotonic() + seconds
    untuned = Route(backends.choose("auto", device, getattr(torch, shape.dtype)))

    def checked(route: Route) -> str | None:
        try:
            return trials.in_child(objection, device, shape, route, seconds=_CHECKS * seconds)
        except trials.TrialError as error:
            return str(error)

    with ThreadPoolExecutor(len(tried) or 1) as pool:  # most of a check is compiling
        objections = dict(zip(tried, pool.map(checked, tried), strict=True))
    verdicts = {str(route): reason for route, reason in objections.items() if reason}
    passed = [route for route in tried if not objections[route]]
    if not passed:  # the cause may be common to all and may pass, as a lack of memory does
        return Report(untuned, verdicts, False)
    try:
        ratios = trials.in_child(timings, device, shape, passed, seconds=end - time.monotonic())
    except trials.TrialError as error:
        return Report(untuned, verdicts | {"timing": str(error)}, False)
    speedups = dict(zip(passed, ratios, strict=True))
    crowded = any("out of memory" in reason for reason in verdicts.values())
    return Report(_fastest(untuned, speedups), verdicts | _described(speedups), not crowded)


def _fastest(untuned: Route, speedups: Mapping[Route, float | None]) -> Route:
    """The best matmul and rows, with each of the kernels that stand beside them and gain."""
    faster = {route: ratio for route, ratio in speedups.items() if ratio and ratio >= GAIN}
    heads = [route for route in faster if not (route.divergence or route.tokens)]
    best = max(heads, key=faster.__getitem__, default=untuned)
    return best._replace(
        divergence=any(route.divergence for route in faster),
        tokens=any(route.tokens for route in faster),
    )


def _described(speedups: Mapping[Route, float | None]) -> dict[str, str]:
    wrong = "it disagrees with the untuned route on a full chunk"
    return {str(r): f"{ratio:.2f}x as fast" if ratio else wrong for r, ratio in speedups.items()}


def tune(device: torch.device, shape: Shape, seconds: float = SECONDS) -> Report:
    """Measures again, and caches the result for this machine."""
    report = measure(device, shape, candidates(device, shape), seconds)
    if report.complete:
        record = {"shape": shape, "route": report.route, "verdicts": report.verdicts}
        trials.store(routes.cache_file(device, shape), record)
    return report


def _decided(device: torch.device, shape: Shape) -> Route | None:
    if route := routes.listed(device, shape) or routes.cached(device, shape):
        return route
    report = tune(device, shape)
    if not report.complete:
        reasons = "; ".join(sorted(set(report.verdicts.values())))
        warnings.warn(
            f"rlkern could not finish tuning, and uses {report.route}: {reasons}", stacklevel=1
        )
    return report.route


def start(
    device: torch.device,
    shape: Shape,
    *,
    enabled: bool = True,
    kept: Callable[[Callable[[], Record], Callable[[Record], bool]], Record] | None = None,
) -> None:
    """For the start of training: fixes this head's route, and tunes first if none is cached.

    Every rank calls it, and rank 0 decides. `kept(compute, still_valid)` lets a run store the
    choice, so that resuming keeps its arithmetic. It does nothing where there is no choice.
    """
    if not candidates(device, shape):
        return
    if not enabled or routes.tuning_is_off():
        routes.pin(shape, None)
        return
    machine = routes.cache_folder(device).name

    def decide() -> Record:
        joined = dist.is_available() and dist.is_initialized()
        leads = not joined or dist.get_rank() == 0
        records = [{"machine": machine, "route": _decided(device, shape) if leads else None}]
        if joined:
            dist.broadcast_object_list(
                records, device=device if dist.get_backend() == "nccl" else None
            )
        return records[0]

    def on_some_rank(record: Record) -> bool:
        same = [record["machine"] == machine]
        if dist.is_available() and dist.is_initialized():
            same *= dist.get_world_size()
            dist.all_gather_object(same, same[0])
        return any(same)

    record = kept(decide, on_some_rank) if kept else decide()
    # A rank with another card has not seen the route pass.
    routes.pin(shape, Route.parse(*record["route"]) if record["machine"] == machine else None)
