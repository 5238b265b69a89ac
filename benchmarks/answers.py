"""The answer checker beside plain math-verify: agreement with labels, and CPU time.

python -m benchmarks.answers [FOLDER]

FOLDER holds public sets as JSON lines, under the names in `PUBLIC`.
"""

import argparse
import json
import logging
import resource
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from rlkern.rewards import math_correct
from rlkern.rewards.answers.pool import POOL
from rlkern.rewards.answers.stated import stated_gold

Case = tuple[str, str, bool]  # a completion, a gold, and whether the completion is right
LABELLED = Path(__file__).parents[1] / "tests" / "answers"
PUBLIC = {
    "math500-first300": "answer",
    "minerva": "solution",
    "olympiadbench": "final_answer",
    "gsm8k-test": "answer",
}


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _public_cases(folder: Path) -> Iterator[tuple[str, list[Case]]]:
    golds: list[str] = []
    mismatched: list[Case] = []
    for name, column in PUBLIC.items():
        stored = [row[column] for row in _rows(folder / f"{name}.jsonl")]
        answers = [stated_gold(gold[0] if isinstance(gold, list) else gold) for gold in stored]
        answers = [answer.replace("$", "") if "\\$" not in answer else answer for answer in answers]
        golds += answers
        neighbours = pairwise(answers)
        mismatched += [(rf"\boxed{{{a}}}", b, False) for a, b in neighbours if a != b]
    yield "public golds, boxed", [(rf"So $\boxed{{{gold}}}$.", gold, True) for gold in golds]
    yield "public golds, in tags", [(f"<answer>{gold}</answer>", gold, True) for gold in golds]
    yield "public golds, against the next row's", mismatched
    math = _rows(folder / "math500-first300.jsonl")
    yield "MATH solutions", [(row["solution"], row["answer"], True) for row in math]
    parts = [row["answer"].split("#### ") for row in _rows(folder / "gsm8k-test.jsonl")]
    yield "GSM8K solutions without their last line", [(text, gold, True) for text, gold in parts]


def _plain_math_verify(completions: Sequence[str], golds: Sequence[str]) -> list[bool]:
    """With default options. It finds no gold outside delimiters, so a bare one is boxed."""
    from math_verify import parse, verify

    boxed = (gold if "\\boxed" in gold else rf"\boxed{{{gold}}}" for gold in golds)
    return list(map(verify, map(parse, boxed), map(parse, completions)))


def _cpu_seconds() -> float:
    POOL.close()  # a worker's time counts once it has ended
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _measured(check: Callable[..., list[bool]], cases: list[Case]) -> str:
    completions, golds, labels = zip(*cases, strict=True)
    start = _cpu_seconds()
    verdicts = check(completions, golds)
    errors = [verdict for verdict, label in zip(verdicts, labels, strict=True) if verdict != label]
    return f"{len(cases) - len(errors)} | {sum(errors)} | {_cpu_seconds() - start:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    sets = {
        path.name: [(row["completion"], row["gold"], row["expected"]) for row in _rows(path)]
        for path in sorted(LABELLED.glob("*.jsonl"))
    }
    sets |= dict(_public_cases(folder)) if folder else {}
    columns = "agrees | false accepts | CPU s"
    print(f"| set | cases | rlkern {columns} | math-verify {columns} |\n{'|---' * 8}|")
    for name, cases in sets.items():
        results = (_measured(check, cases) for check in (math_correct, _plain_math_verify))
        print(f"| {name} | {len(cases)} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
