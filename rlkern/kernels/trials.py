"""Lets a kernel prove itself on the user's device before it becomes a default.

A trial runs in a child process with a deadline, because an illegal address ruins a CUDA context
and a kernel can hang. Its answer is cached for the card, the libraries and the kernel's source.
"""

import hashlib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch


class TrialError(RuntimeError):
    """A trial gave no answer. That is not cached, since the cause may pass."""


def cache_path(kind: str, device: torch.device, sources: Iterable[Path], *more: Any) -> Path:
    """A name in the user's cache for this card, these libraries, these files and `more`."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    libraries = [torch.__version__, _driver()]
    with suppress(PackageNotFoundError):
        libraries.append(version("triton"))
    key = repr((more, card, libraries, [file.read_bytes() for file in sorted(sources)]))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rlkern")
    return folder / kind / hashlib.sha256(key.encode()).hexdigest()


def store(path: Path, value: Any) -> bool:
    """Whether the cache could be written, which a read-only home folder prevents."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value))
        return True
    return False


def run_trial(
    function: Callable[..., Any], device: torch.device, *arguments: Any, seconds: float = 120
) -> Any:
    """`in_child`, cached until any Python file in the function's folder has changed."""
    sources = Path(inspect.getfile(function)).parent.glob("*.py")
    answer = cache_path(
        "trials", device, sources, function.__module__, function.__name__, arguments
    )
    with suppress(OSError, ValueError):
        return json.loads(answer.read_text())
    if not seconds:  # the caller only reads the cache
        raise TrialError("its trial has not run")
    store(answer, result := in_child(function, device, *arguments, seconds=seconds))
    return result


def verdict(objection: Callable[..., Any], *arguments: Any, seconds: float = 120) -> str | None:
    """`run_trial` for a function that says why not to use a kernel. No answer is a reason too."""
    try:
        return run_trial(objection, *arguments, seconds=seconds)
    except TrialError as error:
        return str(error)


def no_gain(device: torch.device, new: Callable[[], Any], old: Callable[[], Any]) -> str | None:
    """The objection to a kernel that varies, or that on a GPU is not 5% faster."""
    from triton.testing import do_bench

    if not all(torch.equal(new(), new()) for _ in range(2)):
        return "its results vary on this device"
    times = (do_bench(call, return_mode="median") for call in (new, old))
    slow = device.type == "cuda" and 1.05 * next(times) > next(times)
    return "it is no faster on this device" if slow else None


def in_child(
    function: Callable[..., Any], device: torch.device, *arguments: Any, seconds: float
) -> Any:
    """`function(device, *arguments)`, where the arguments and the result are JSON."""
    name = f"{function.__module__}:{function.__name__}"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, name, str(device), json.dumps(arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise TrialError(f"its trial did not end in {seconds:g} s") from None
    if child.returncode:
        errors = [line for line in child.stderr.splitlines() if "Error" in line]
        cause = errors[-1] if errors else f"exit status {child.returncode}"
        raise TrialError(f"its trial failed ({cause.strip()[:200]})")
    return json.loads(child.stdout.splitlines()[-1])


def _driver() -> str:
    with suppress(OSError):
        return Path("/proc/driver/nvidia/version").read_text()
    return ""


if __name__ == "__main__":
    target, where = pkgutil.resolve_name(sys.argv[1]), torch.device(sys.argv[2])
    if where.type == "cuda":
        torch.cuda.set_device(where)
    print("\n" + json.dumps(target(where, *json.loads(sys.argv[3]))))
