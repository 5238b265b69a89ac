"""`rlkern eval`: pass@k with intervals, and the length of right and wrong answers."""

import json
from dataclasses import dataclass, field
from math import comb
from pathlib import Path

from rlkern.models.policy import Policy
from rlkern.options import InputError, check_count, check_number, option
from rlkern.recipes.grpo import play_all
from rlkern.recipes.problems import ProblemConfig, Problems
from rlkern.train import folder as files
from rlkern.train.config import SamplingConfig
from rlkern.train.examples import batch_of, encode
from rlkern.train.job import Job
from rlkern.train.report import by_name, print_table, ratio_summary, summarize


@dataclass(frozen=True, kw_only=True)
class Config(ProblemConfig, SamplingConfig):
    data: str = field(metadata={"help": "problems with answers: a data file or a hub name"})
    samples: int = option(8, "completions of each problem; k is each power of 2 up to this")
    top_p: float = option(1.0, "completions are drawn from this nucleus")
    eval_size: int | None = option(None, "evaluate on a seeded sample of this many problems")
    output: str | None = option(None, "a new JSON file for the results and every completion")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("samples", self.samples)
        check_number("top_p", self.top_p, above=0, at_most=1)
        if self.eval_size is not None:
            check_count("eval_size", self.eval_size)
        if self.temperature == 0 and self.samples > 1:
            raise InputError("greedy completions are all alike; give --samples 1")


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - right, k) / comb(samples, k)


def main(config: Config) -> None:
    output = Path(config.output) if config.output else None
    if output and (output.exists() or not output.parent.is_dir()):
        raise InputError(f"--output {output} must be a new file in a folder that exists")
    job, n = Job(config), config.samples
    problems = Problems(job, config, binary=True)
    rows = problems.read(config.data)
    if config.eval_size and config.eval_size < len(rows):
        rows = batch_of(rows, config.eval_size, 0, 0)
    job.use(Policy.load(config.model, job.device, trained=False))
    items = [item for item in encode(job, rows, "held_out") for _ in range(n)]
    episodes = play_all(job, problems.play, items, config.temperature, "evaluate", config.top_p)
    groups = [episodes[start : start + n] for start in range(0, len(episodes), n)]

    ks = sorted({n, *(2**i for i in range(n.bit_length()))})
    scores = [
        {f"pass@{k}": pass_at(k, sum(bool(own.correct) for own in group), n) for k in ks}
        | {"mean_length": sum(own.length for own in group) / n}
        | {"finished": sum(own.finished for own in group) / n}
        for group in groups
    ]
    summary = summarize(by_name(scores))
    for name, right in (("mean_length_correct", True), ("mean_length_wrong", False)):
        lengths = [[own.length for own in group if own.correct == right] for group in groups]
        if any(lengths):
            summary.means[name], summary.intervals[name] = ratio_summary(
                list(map(sum, lengths)), list(map(len, lengths))
            )
    print_table(job.console, f"{len(groups)} problems x {n} samples", {"result": summary})
    if output:
        completions = [own.shown | {"length": own.length} for own in episodes]
        record = {**summary.means, "intervals": summary.intervals, **job.notes}
        text = json.dumps(record | {"completions": completions}, indent=1, ensure_ascii=False)
        job.lead(lambda: files.write_text(output, text + "\n"), output)
    job.close()
