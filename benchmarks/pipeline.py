"""CPU time of the work around training, at a usual size and at ten times that.

    python -m benchmarks.pipeline [NAME ...]

Each case runs in a new process, so its time includes imports and its answer-checking workers.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

Case = Callable[[Path, int], str]  # writes its input in a folder, and gives the code to time


def _write_lines(path: Path, rows: Iterable[Any]) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _passages(count: int) -> Iterator[dict[str, str]]:
    rng, words = random.Random(0), [f"w{i:04}" for i in range(5000)]
    return ({"id": str(i), "contents": " ".join(rng.choices(words, k=100))} for i in range(count))


def corpus(suffix: str, folder: Path, count: int) -> str:
    path = folder / f"corpus.{suffix}"
    _write_lines(lines := folder / "corpus.jsonl", _passages(count))
    if suffix == "parquet":
        # In a process of its own, since a child's peak memory starts from its parent's.
        code = (
            "import pyarrow.json as j, pyarrow.parquet as p; p.write_table(j.read_json({!r}), {!r})"
        )
        subprocess.run([sys.executable, "-c", code.format(str(lines), str(path))], check=True)
    elif suffix == "csv":
        with open(path, "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["id", "contents"])
            writer.writeheader()
            writer.writerows(_passages(count))
    return (
        "from rlkern.train.data import read_rows\n"
        f"assert len([row.text('contents') for row in read_rows({str(path)!r})]) == {count}"
    )


def _checking(folder: Path, completions: Iterable[str], answers: Iterable[int], right: int) -> str:
    _write_lines(path := folder / "answers.jsonl", zip(completions, answers, strict=True))
    return (
        "import json; from rlkern.rewards import math_correct\n"
        f"assert sum(math_correct(*zip(*map(json.loads, open({str(path)!r}))))) == {right}"
    )


def answers(folder: Path, count: int) -> str:
    """Worked solutions of about 500 characters, half of them right."""
    work = "We add $x = \\frac{1}{2}$ to each side, and 3 + 4 = 7.\n" * 9
    completions = (f"{work}So the answer is $\\boxed{{{i + i % 2}}}$." for i in range(count))
    return _checking(folder, completions, range(count), count // 2)


def loops(folder: Path, length: int) -> str:
    """Eight completions that repeat themselves, as a weak policy's do."""
    units = ["1 ", "1, ", "x = ", "\\(", "\\frac{1}{", "(", "\\boxed{", "The answer is "]
    return _checking(folder, (unit * (length // len(unit)) for unit in units), [7] * 8, 0)


def report(folder: Path, steps: int) -> str:
    """A run that logs 24 metrics and one sample a step."""
    rng, names = random.Random(0), ["reward", "loss", *(f"rewards/{i}" for i in range(22))]
    (folder / "run.json").write_text('{"format": 2, "recipe": "t2t-grpo", "config": {}}')
    rows = ({"step": step, **{name: rng.random() for name in names}} for step in range(steps))
    _write_lines(folder / "metrics.jsonl", rows)
    samples = ({"step": row["id"], "completion": row["contents"]} for row in _passages(steps))
    _write_lines(folder / "samples.jsonl", samples)
    argv = ["report", str(folder), f"--output={folder / 'report.html'}"]
    return f"from rlkern.cli import main; main({argv})"


CASES: dict[str, tuple[Case, int, str]] = {
    "jsonl": (partial(corpus, "jsonl"), 50_000, "passages"),
    "csv": (partial(corpus, "csv"), 50_000, "passages"),
    "parquet": (partial(corpus, "parquet"), 50_000, "passages"),
    "answers": (answers, 512, "completions"),
    "loops": (loops, 2_000, "characters"),
    "report": (report, 10_000, "steps"),
}


def measure(code: str) -> tuple[float, float]:
    """CPU seconds with those of its children, and the largest process's peak MiB."""
    process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"this failed:\n{code}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    for name in sys.argv[1:] or CASES:
        case, usual, unit = CASES[name]
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                seconds, mebibytes = measure(case(Path(folder), size))
            print(f"{name:8}{size:8,} {unit:12}{seconds:6.2f} s{mebibytes:6.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
