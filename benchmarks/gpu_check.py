"""Builds, tests and times every kernel on a GPU, in under 8 minutes and with no network.

    python -m benchmarks.gpu_check --output gpu-check.json

It needs torch, Triton, transformers, pytest, pytest-xdist, hypothesis, setuptools, pybind11 and
nvcc. Peers are timed if installed. Each part runs in a process of its own with a deadline, and the
report is written again after each, so a hang or a crash loses only that part.
"""

import argparse
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 465
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1"]
# What gives each benchmark its rows, and the most seconds that each may take.
BENCHMARKS = {
    "routes": ("benchmarks.routes:route_rows", 80),
    "logits": ("benchmarks.grid:logits_rows", 20),
    "nli": ("benchmarks.nli:offline_rows", 45),
    "head": ("benchmarks.grid:head_rows", TOTAL_SECONDS),
}


def run(command: Sequence[str], seconds: float, **variables: str) -> dict[str, Any]:
    """The command's status, its JSON lines as "rows", and the end of its other output."""
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **variables}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
            )
            status = "passed" if process.wait(max(1, seconds)) == 0 else "failed"
        except FileNotFoundError:
            status = f"{command[0]} not found"
        except subprocess.TimeoutExpired:
            status = "out of time"
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        lines = log.read().splitlines()
    rows = [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]
    output = [line for line in lines if not line.startswith('{"')][
        -5 if status == "passed" else -250 :
    ]
    return {
        "status": status,
        "seconds": round(time.monotonic() - start),
        "rows": rows,
        "output": output,
    }


def test_commands() -> dict[str, list[str]]:
    """They run side by side, since most of their time goes to compiling on the CPU."""
    commands = {
        path.stem: [*PYTEST, str(path)] for path in sorted(ROOT.glob("tests/kernels/test_*.py"))
    }
    commands["test_fused"] += ["-n", "4"]  # it has the most to compile
    commands["gpu"] = [*PYTEST, "tests/test_gpu.py"]
    commands["trainer"] = [*PYTEST, "tests/test_gpu_trainer.py"]
    small = [*PYTEST, "tests/test_gpu.py", "-k", "small_case"]
    commands["memcheck"] = [*SANITIZER, "--tool=memcheck", *small]
    commands["racecheck"] = [
        *SANITIZER,
        "--tool=racecheck",
        "--kernel-name=kns=rows_kernel",
        *small,
    ]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--commit", help="for a copy of the tree without its git history")
    parser.add_argument("--seconds", type=int, default=TOTAL_SECONDS, help="the deadline")
    parts_named = ["build", "tests", *BENCHMARKS]
    parser.add_argument("--parts", nargs="+", choices=parts_named, default=parts_named)
    parser.add_argument("--rows", help=argparse.SUPPRESS)
    args = parser.parse_args()
    end = time.monotonic() + args.seconds
    import torch

    if not torch.cuda.is_available():
        sys.exit("The GPU check needs a GPU, and torch sees none.")
    if args.rows:
        for row in pkgutil.resolve_name(args.rows)(torch.device("cuda")):
            print(json.dumps(row), flush=True)
        return
    from rlkern.cli.bench.measure import machine

    described = run(["git", "describe", "--always", "--dirty", "--abbrev=40"], 5)
    commit = args.commit or (described["output"][0] if described["status"] == "passed" else None)
    parts: dict[str, Any] = {}
    report = {**machine(torch.device("cuda")), "commit": commit, "parts": parts}

    def record(name: str, result: dict[str, Any]) -> None:
        parts[name] = result
        args.output.write_text(json.dumps(report, indent=1) + "\n")
        print(f"{name}: {result['status']} in {result['seconds']} s", *result["output"], sep="\n  ")

    if "build" in args.parts:
        build = [sys.executable, "setup.py", "build_ext", "--inplace", "-j2"]
        record("build", run(build, 80, RLKERN_CUDA="1"))
    commands = test_commands() if "tests" in args.parts else {}

    def test(name: str) -> dict[str, Any]:
        # The sanitizer sees a stray access only if each tensor is an allocation of its own.
        caching = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        return run(commands[name], 170, OMP_NUM_THREADS="1", **caching)

    with ThreadPoolExecutor(len(commands) or 1) as threads:
        for name, result in zip(commands, threads.map(test, commands), strict=True):
            record(name, result)
    failed = any(part["status"] != "passed" for part in parts.values())
    for name, (rows, seconds) in BENCHMARKS.items():
        if name not in args.parts:
            continue
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--rows", rows]
        record(name, run(command, min(seconds, end - time.monotonic())))
        failed |= parts[name]["status"] == "failed"
        if name == "routes" and parts[name]["rows"]:  # the later parts follow what it measured
            table = args.output.with_name(f"{args.output.stem}-routes.json").resolve()
            table.write_text(json.dumps({report["device"]: parts[name]["rows"]}, indent=1) + "\n")
            os.environ["RLKERN_ROUTES"] = str(table)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
