"""Chooses the charts of each training stage, apart, since their losses differ in kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlkern.cli.report.charts import Chart, chart
from rlkern.cli.report.runs import RunFolder, Series

_TITLES = {
    "reward": "Reward",
    "accuracy": "Accuracy",
    "exact_match": "Exact match",
    "entropy": "Entropy",
    "completions/mean_length": "Length in tokens",
    "completions/mean_length_correct": "Length of right answers",
    "completions/mean_length_wrong": "Length of wrong answers",
    "kl": "KL to the reference",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
}

Logs = Mapping[int, Mapping[str, Series]]  # by the run's index, then by name


@dataclass(frozen=True)
class Stage:
    name: str
    charts: list[Chart]
    other_charts: list[Chart]
    phases: list[str]
    seconds: dict[int, list[float]]  # by the run's index: each phase's mean over the steps


def _charts(logs: Logs, names: Sequence[str]) -> list[Chart]:
    curves = {name: {run: log[name] for run, log in logs.items() if name in log} for name in names}
    return [chart(_TITLES.get(name, name), lines) for name, lines in curves.items() if lines]


def _seconds(log: Mapping[str, Series], phases: Sequence[str]) -> list[float]:
    """A phase that a step does not log took no time in it. The last item is the step's rest."""
    steps = max(len(series.steps) for series in log.values())
    names = [*phases, "time/other", "step_time"]
    *means, other, whole = (sum(log[name].values) / steps if name in log else 0.0 for name in names)
    return [*means, max(other, whole - sum(means))]


def _stage(stage: str, logs: Logs) -> Stage:
    names = list(dict.fromkeys(name for log in logs.values() for name in log))
    main = [*_TITLES, *(name for name in names if name.startswith(("rewards/", f"{stage}/")))]
    phases = [name for name in names if name.startswith("time/") and name != "time/other"]
    seconds = {run: _seconds(log, phases) for run, log in logs.items() if log}
    return Stage(
        stage,
        _charts(logs, main),
        _charts(logs, [name for name in names if name not in main]),
        [*(phase.removeprefix("time/") for phase in phases), "other" if phases else "step"],
        {run: means for run, means in seconds.items() if sum(means) > 0},
    )


def stages(runs: Sequence[RunFolder]) -> list[Stage]:
    return [
        _stage(name, {i: run.metrics[name] for i, run in enumerate(runs) if name in run.metrics})
        for name in dict.fromkeys(name for run in runs for name in run.metrics)
    ]


def held_out_charts(runs: Sequence[RunFolder]) -> list[Chart]:
    """None if every run was evaluated only before and after, which the table already shows."""
    logs = {index: run.held_out_metrics for index, run in enumerate(runs)}
    if not any(len(series.steps) > 2 for log in logs.values() for series in log.values()):
        return []
    return _charts(logs, list(dict.fromkeys(name for log in logs.values() for name in log)))
