"""`rlkern eval`: pass@k with intervals, and the length of right and wrong answers."""

import json
from dataclasses import dataclass, field
from math import comb
from pathlib import Path

from rlkern.algorithms.config import TaskConfig, TaskOptions, TurnConfig
from rlkern.algorithms.task import Task
from rlkern.options import InputError, check_count, option
from rlkern.train import files
from rlkern.train.config import ModelConfig, PromptConfig, SamplingConfig, picked
from rlkern.train.evaluate import print_table, ratio_summary, summarize
from rlkern.train.examples import batch_of
from rlkern.train.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Config(TaskOptions, TurnConfig, SamplingConfig, PromptConfig, ModelConfig):
    data: str = field(metadata={"help": "problems with answers: a data file or a hub name"})
    samples: int = option(8, "completions of each problem; k is each power of 2 up to this")
    eval_size: int | None = option(None, "evaluate on a seeded sample of this many problems")
    output: str | None = option(None, "a new JSON file for the results and every completion")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("samples", self.samples)
        self.check_counts(["eval_size"])
        if self.temperature == 0 and self.samples > 1:
            raise InputError("greedy completions are all alike; give --samples 1")


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - right, k) / comb(samples, k)


def main(config: Config) -> None:
    output = Path(config.output) if config.output else None
    if output and (output.exists() or not output.parent.is_dir()):
        raise InputError(f"--output {output} must be a new file in a folder that exists")
    trainer, n = Trainer(**picked(vars(config), ModelConfig)), config.samples
    settings = picked(vars(config), TaskConfig)
    settings["eval_temperature"] = settings.pop("temperature")
    task: Task = Task(binary=True, **settings | config.task())
    task.attach(trainer)
    examples = task.read_all(config.data, "held_out")
    if config.eval_size and config.eval_size < len(examples):
        examples = batch_of(examples, config.eval_size, 0, 0)
    with trainer.loaded(trained=False), trainer.ranks.together():
        results = task.evaluate([e for e in task.encode(examples, "held_out") for _ in range(n)])
    groups = [[r.metrics for r in results[i : i + n]] for i in range(0, len(results), n)]

    ks = sorted({n, *(2**i for i in range(n.bit_length()))})
    means = ["mean_length", "finished"] + ["unscored"] * any(
        r.metrics.get("unscored") for r in results
    )
    summary = summarize(
        [
            {f"pass@{k}": pass_at(k, sum(m.get("accuracy") == 1 for m in group), n) for k in ks}
            | {name: sum(m.get(name, 0) for m in group) / n for name in means}
            for group in groups
        ]
    )
    for name, right in (("mean_length_correct", 1), ("mean_length_wrong", 0)):
        lengths = [[m["mean_length"] for m in g if m.get("accuracy") == right] for g in groups]
        if any(lengths):
            summary.means[name], summary.intervals[name] = ratio_summary(
                list(map(sum, lengths)), list(map(len, lengths))
            )
    print_table(
        trainer.screen.console, f"{len(groups)} problems x {n} samples", {"result": summary}
    )
    if output:
        completions = [result.log | {"length": result.metrics["mean_length"]} for result in results]
        record = {**summary.means, "intervals": summary.intervals, **trainer.notes}
        text = json.dumps(
            record | {"completions": completions}, indent=1, ensure_ascii=False, default=str
        )
        trainer.ranks.lead(lambda: files.write_text(output, text + "\n"), output)
    trainer.ranks.wait()
