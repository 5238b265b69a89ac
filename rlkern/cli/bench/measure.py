"""Interleaved timing, peak memory and error against float64."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import torch

from rlkern.cli.bench.cases import Case, Data
from rlkern.cli.bench.providers import BACKEND_PROVIDERS, PROVIDERS, Outcome


def machine(device: torch.device) -> dict[str, Any]:
    """What a result was measured on."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        level, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        name = f"{platform.machine()} CPU, {level}, {threads} threads"
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers", "trl", "liger-kernel", "verl"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"device": name, "versions": versions}


def synchronized(step: Callable[[], Any], device: torch.device) -> Any:
    result = step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return result


def interleaved(
    steps: Mapping[str, Callable[[], Any]], device: torch.device, repeats: int
) -> dict[str, float]:
    """Each step's median seconds. They take turns, so that drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    synchronized(lambda: None, device)
    for _ in range(repeats):
        for name, step in steps.items():
            start = time.perf_counter()
            synchronized(step, device)
            times[name].append(time.perf_counter() - start)
    return {name: median(values) for name, values in times.items()}


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that `step` adds, gradients included. On a CPU it is resident memory."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        synchronized(step, device)
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except (AttributeError, OSError):
        return None
    before = _resident("VmRSS")
    step()
    return max(0, _resident("VmHWM") - before)


def _errors(outcome: Outcome, logprobs: torch.Tensor, grad: torch.Tensor) -> dict[str, float]:
    errors = {}
    if outcome.logprobs is not None:
        errors["logprob_error"] = (outcome.logprobs[0] - logprobs).abs().max().item()
    if outcome.hidden_grad is not None:
        errors["grad_error"] = ((outcome.hidden_grad[0] - grad).norm() / grad.norm()).item()
    return errors


def run_case(
    case: Case, device: torch.device, names: Sequence[str], repeats: int
) -> dict[str, dict[str, Any]]:
    """Each provider's figures, or under "skipped" why it has none."""
    data = Data(case, device)
    exact, steps = data.exact(), {}
    results: dict[str, dict[str, Any]] = {}
    for name in names:
        try:
            step = (PROVIDERS | BACKEND_PROVIDERS)[name](data)
            errors = _errors(synchronized(step, device), *exact)  # also the warm-up
            results[name], steps[name] = {**errors, "peak_bytes": peak_bytes(step, device)}, step
        except Exception as error:  # a peer that is missing or fails must not end the comparison
            if name == "rlkern":
                raise
            results[name] = {"skipped": f"{type(error).__name__}: {error}".splitlines()[0][:120]}
    for name, seconds in interleaved(steps, device, repeats).items():
        results[name]["seconds"] = seconds
    return results
