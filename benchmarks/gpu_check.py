"""Builds, tests and times rlkern on a GPU, within 9 minutes and with no network.

    python -m benchmarks.gpu_check --output gpu-check.json

What has not run on a GPU comes first. Each part is a process with a deadline. The report is
replaced every second, so a part that hangs, or a check that is killed, keeps its results so far.
docs/performance.md lists the parts and the packages that they need.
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
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 525
MODULE = "benchmarks.gpu_check"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "-p", MODULE]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1"]
# The files of tests/kernels whose GPU kernels are as they ran on the H100. The others go first.
SEEN = ("advantages", "dpo", "fused", "precision", "support")
_TESTS_SHARE = 0.45  # of the whole time, after which only parts that run alone go on


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    group: str = "tests"  # `--parts` takes a name or a group
    seconds: float | None = None  # a part with a limit of its own runs alone
    needs_build: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)


def all_parts() -> list[Part]:
    """In the order of their starts. Tests run side by side, since they mostly compile."""

    def tests(name: str, file: str, words: str = "", *more: str, **how: Any) -> Part:
        return Part(name, [*PYTEST, f"tests/{file}", "-k", words, *more], **how)

    def timing(name: str, rows: str, seconds: float, **variables: str) -> Part:
        command = [sys.executable, "-m", MODULE, "--rows", f"benchmarks.{rows}"]
        return Part(name, command, "timings", seconds, variables=variables)

    def sanitized(tool: str, *options: str, **variables: str) -> Part:
        small = [*PYTEST, "tests/test_gpu.py", "-k", "small_case"]
        command = [*SANITIZER, f"--tool={tool}", *options, *small]
        return Part(tool, command, needs_build=True, variables=variables)

    def kernel_tests(name: str) -> Part:
        workers = ["-n", "4"] * (name == "fused")  # it has the most to compile
        return tests(f"kernels/{name}", f"kernels/test_{name}.py", "", *workers, needs_build=True)

    files = sorted(path.stem.removeprefix("test_") for path in ROOT.glob("tests/kernels/test_*.py"))
    build = [sys.executable, "setup.py", "build_ext", "--inplace", "-j2"]
    return [
        Part("build", build, "build", variables={"RLKERN_CUDA": "1"}),
        tests("attention", "test_gpu_trainer.py", "attention_kernel"),
        tests("forward", "test_gpu_trainer.py", "not (attention_kernel or compiled or sampl)"),
        tests("compiled", "test_gpu_trainer.py", "compiled and not sampl"),
        tests("sampler", "test_gpu_trainer.py", "sampl", "-n", "2"),
        tests("patch", "integrations/test_gpu_trl.py"),
        tests("distill", "test_gpu.py", "distill"),
        tests("odd-vocabulary", "test_gpu.py", "odd_vocabulary", needs_build=True),
        tests("trials", "test_gpu.py", "trial"),
        *(kernel_tests(name) for name in files if name not in SEEN),
        tests(
            "gpu", "test_gpu.py", "not (distill or odd_vocab or trial or tuner)", needs_build=True
        ),
        # The sanitizer sees a stray access only if each tensor is an allocation of its own.
        sanitized("memcheck", PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
        sanitized("racecheck", "--kernel-name=kns=rows_kernel"),
        *(kernel_tests(name) for name in files if name in SEEN),
        tests("tuner", "test_gpu.py", "tuner", seconds=75),
        timing("step", "step:gpu_rows", 90, RLKERN_TUNE="0"),
        timing("head", "grid:head_rows", 60),
        timing("logits", "grid:logits_rows", 20),
        timing("nli", "nli:offline_rows", 45),
        timing("routes", "routes:route_rows", 80),
    ]


def pytest_runtest_logreport(report: Any) -> None:
    """As a pytest plugin, prints each outcome at once, since the summary may never come."""
    if report.when == "call" or not report.passed:
        row = {"test": report.nodeid, "outcome": report.outcome}
        why = {} if report.passed else {"why": report.longreprtext[-3000:]}
        print("\n" + json.dumps(row | why), flush=True)


class Job:
    """A part that has started."""

    def __init__(self, part: Part, end: float) -> None:
        self.part, self.start, self.end = part, time.monotonic(), end
        threads = {} if part.seconds else {"OMP_NUM_THREADS": "1"}
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **threads}
        self.log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        # `timeout` ends a part that outlives a check that was killed.
        self.process = subprocess.Popen(
            ["timeout", "--signal=KILL", f"{end - self.start + 5:.1f}", *part.command],
            cwd=ROOT,
            env=env | dict(part.variables),
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def kill(self) -> None:
        """Does not wait, since a process that is stuck in the driver may never end."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def result(self) -> dict[str, Any]:
        """The status so far, the JSON lines as "rows", and the end of the other output."""
        code, now = self.process.poll(), time.monotonic()
        self.log.seek(0)
        rows, output = [], []
        for line in self.log.read().decode(errors="replace").splitlines():
            with suppress(ValueError):
                if line.startswith('{"'):
                    rows.append(json.loads(line))
                    continue
            output += [line] if line.strip(".sF ") else []
        outcomes = Counter(row["outcome"] for row in rows if "outcome" in row)
        if code is None:
            status = "running" if now < self.end else "out of time"
        elif code:
            status = "failed"
        else:
            status = "skipped" if outcomes and not outcomes["passed"] else "passed"
        return {
            "status": status,
            "seconds": round(now - self.start),
            **({"tests": dict(outcomes)} if outcomes else {}),
            "rows": [row for row in rows if row.get("outcome") != "passed"],
            "output": output[-5 if status == "passed" else -250 :],
        }


def run(
    parts: Sequence[Part], seconds: float, cores: int, record: Callable[[str, dict[str, Any]], None]
) -> None:
    """Starts the parts in order, and passes on each one's result whenever it may have changed."""
    start, waiting, jobs = time.monotonic(), list(parts), list[Job]()
    share = _TESTS_SHARE if any(part.seconds for part in parts) else 1

    def end_of(part: Part) -> float:
        if not part.seconds:
            return start + share * seconds
        own = time.monotonic() + part.seconds if part is not parts[-1] else start + seconds
        return min(own, start + seconds)

    def may_start(part: Part) -> bool:
        if part.seconds or any(job.part.seconds for job in jobs):
            return not jobs
        building = any(job.part.group == "build" for job in jobs)
        return len(jobs) < cores and not (part.needs_build and building)

    try:
        while waiting or jobs:
            while waiting and may_start(waiting[0]):
                if (end := end_of(part := waiting.pop(0))) > time.monotonic():
                    jobs.append(Job(part, end))
            with suppress(subprocess.TimeoutExpired):
                for job in jobs[:1]:
                    job.process.wait(1)
            for job in list(jobs):
                record(job.part.name, result := job.result())
                if result["status"] != "running":
                    job.kill()
                    job.log.close()
                    jobs.remove(job)
    finally:
        for job in jobs:
            job.kill()
            record(job.part.name, job.result() | {"status": "interrupted"})


def _write(path: Path, content: Any) -> None:
    """A kill leaves the old file or the new one."""
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


def check(parts: Sequence[Part], output: Path, seconds: float, about: Mapping[str, Any]) -> bool:
    """Whether nothing failed. Only a timing may be cut short, or not be reached."""
    results: dict[str, Any] = {part.name: {"status": "not started"} for part in parts}

    def record(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        _write(output, {**about, "parts": results})
        if result["status"] != "running":
            failures = [row["test"] for row in result["rows"] if row.get("outcome") == "failed"]
            line = f"{name}: {result['status']} in {result['seconds']} s {result.get('tests', '')}"
            shown = failures or result["output"][-10:] * (result["status"] == "failed")
            print(line, *shown, sep="\n  ", flush=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The GPU check was stopped."))
    _write(output, {**about, "parts": results})
    run(parts, seconds, len(os.sched_getaffinity(0)), record)
    if routes := results.get("routes", {}).get("rows"):
        _write(output.with_name(f"{output.stem}-routes.json"), {about["device"]: routes})
    statuses = [(part, results[part.name]["status"]) for part in parts]
    return not any(
        found == "failed" if part.group == "timings" else found != "passed"
        for part, found in statuses
    )


def machine_rows(device: Any) -> Iterator[dict[str, Any]]:
    from rlkern.cli.bench.measure import machine

    yield machine(device)


def _print_rows(name: str) -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit("The GPU check needs a GPU, and torch sees none.")
    failed = False
    for row in pkgutil.resolve_name(name)(torch.device("cuda")):
        print("\n" + json.dumps(row), flush=True)
        failed |= "failed" in row
    sys.exit(int(failed))


def _about(commit: str | None, seconds: float) -> dict[str, Any]:
    """The card, the versions and the commit. This process itself never touches the GPU."""
    found: dict[str, Any] = {}
    machine = Part("machine", [sys.executable, "-m", MODULE, "--rows", f"{MODULE}:machine_rows"])
    git = Part("git", ["git", "describe", "--always", "--dirty", "--abbrev=40"])
    run([machine, git], seconds, 2, found.__setitem__)
    if not found["machine"]["rows"]:
        sys.exit("\n".join(found["machine"]["output"]) or "torch did not start in time.")
    described = found["git"]["output"][0] if found["git"]["status"] == "passed" else None
    return found["machine"]["rows"][0] | {"commit": commit or described}


def main() -> None:
    start, parts = time.monotonic(), all_parts()
    names = list(dict.fromkeys([*(p.group for p in parts), *(p.name for p in parts)]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--commit", help="for a copy of the tree without its git history")
    parser.add_argument("--seconds", type=int, default=TOTAL_SECONDS, help="the deadline")
    parser.add_argument(
        "--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names)
    )
    parser.add_argument("--rows", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rows:
        _print_rows(args.rows)
    if args.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {args.seconds}")
    if not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    about = _about(args.commit, args.seconds)
    chosen = [part for part in parts if {part.name, part.group} & set(args.parts)]
    left = args.seconds - (time.monotonic() - start)
    sys.exit(0 if check(chosen, args.output, left, about) else 1)


if __name__ == "__main__":
    main()
