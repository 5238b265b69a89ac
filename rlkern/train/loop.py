"""The one training loop. A recipe collects batches and gives losses; the rest is here."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from rlkern.models.policy import HeadInput, Policy
from rlkern.ops import LossOutput
from rlkern.rollout import Trajectory
from rlkern.train.report import Samples, print_table, summarize
from rlkern.train.run import Run


@dataclass(frozen=True)
class Unit:
    """Trajectories that must share a micro-batch, and what the recipe's loss needs for them."""

    trajectories: tuple[Trajectory, ...]
    count: int  # what it adds to the step's normaliser
    data: Any = None
    live: bool = True  # false if it has no gradient, and so needs no forward pass

    def width(self) -> int:
        return max(len(row.prompt) + len(row.completion) for row in self.trajectories)


@dataclass(frozen=True)
class Batch:
    """This process's part of one step."""

    units: list[Unit]
    metrics: Samples = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    batches: Iterator[Batch]
    loss: Callable[[Sequence[Unit], int], LossOutput]  # of a micro-batch and the normaliser


class Recipe(Protocol):
    policy: Policy

    def stages(self) -> Iterator[Stage]:
        """Each stage is asked for once the one before has finished."""

    def evaluate(self, moment: str) -> Samples:
        """Each metric for every held-out row, over all processes."""


class DivergedError(RuntimeError):
    pass


def head_input(policy: Policy, units: Sequence[Unit]) -> HeadInput:
    """Rows are each unit's first trajectory, then each unit's second, as `dpo_loss` wants."""
    rows = [
        row for same in zip(*(unit.trajectories for unit in units), strict=True) for row in same
    ]
    return policy.head_input([row.prompt for row in rows], [row.completion for row in rows])


def micro_batches(units: Sequence[Unit], tokens: int) -> Iterator[list[Unit]]:
    """Runs of units of at most `tokens` padded tokens, or of one unit."""
    batch: list[Unit] = []
    for unit in units:
        rows = [row for member in (*batch, unit) for row in member.trajectories]
        width = max(len(row.prompt) for row in rows) + max(len(row.completion) for row in rows)
        if batch and len(rows) * width > tokens:
            yield batch
            batch = []
        batch.append(unit)
    if batch:
        yield batch


def accumulate(run: Run, model: torch.nn.Module, stage: Stage, batch: Batch) -> dict[str, float]:
    """Leaves the whole step's gradient on every process, and returns the step's metrics."""
    normalizer = sum(run.gather([sum(unit.count for unit in batch.units)]))
    outputs = []
    live = [unit for unit in batch.units if unit.live]
    for units in micro_batches(live, run.config.micro_batch_tokens):
        with run.accelerator.autocast():
            out = stage.loss(units, normalizer)
        out.loss.backward()
        outputs.append((sum(unit.count for unit in units), out.loss.detach(), out.metrics))
    # One sum after the last micro-batch: processes may run different numbers of them, or none.
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if run.accelerator.num_processes > 1:
            parameter.grad = run.accelerator.reduce(parameter.grad, "sum")

    parts = run.gather(
        (count, loss.item(), {name: value.item() for name, value in metrics.items()})
        for count, loss, metrics in outputs
    )
    row: dict[str, float] = defaultdict(float, loss=sum(loss for _, loss, _ in parts))
    counted = sum(count for count, _, _ in parts)
    for count, _, metrics in parts:
        for name, value in metrics.items():
            row[name] += value if name == "num_tokens" else value * count / counted
    collected = run.gather([batch.metrics])
    for name in batch.metrics:
        values = [value for metrics in collected for value in metrics[name]]
        row[name] = sum(values) / len(values)
    return row


def _run_stage(run: Run, model: torch.nn.Module, stage: Stage, done: list[float]) -> None:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, stage.learning_rate, weight_decay=0, fused=True)
    with run.progress(stage.name, stage.steps) as advance:
        for _ in range(stage.steps):
            start, step = time.perf_counter(), len(done) + 1
            row = accumulate(run, model, stage, next(stage.batches))
            norm = torch.nn.utils.clip_grad_norm_(parameters, run.config.max_grad_norm).item()
            if not math.isfinite(row["loss"] + norm):
                raise DivergedError(f"step {step} has loss {row['loss']} and gradient norm {norm}")
            optimizer.step()
            optimizer.zero_grad()
            done.append(time.perf_counter() - start)
            row.update(grad_norm=norm, learning_rate=stage.learning_rate, step_time=done[-1])
            run.append("metrics.jsonl", [{"step": step, "stage": stage.name, **row}])
            shown = [name for name in ("loss", "reward", "accuracy") if name in row]
            advance(1, "  ".join(f"{name} {row[name]:.3f}" for name in shown))


def train(run: Run, recipe: Recipe) -> dict[str, Any]:
    """Evaluates, runs every stage, saves the model, evaluates again, and returns the summary."""
    run.open_folder()
    before = summarize(recipe.evaluate("before"))
    start = time.perf_counter()
    done: list[float] = []
    try:
        for stage in recipe.stages():
            _run_stage(run, recipe.policy.model, stage, done)
    finally:
        if done:  # also after Ctrl-C or an error, with the last good weights
            run.save(recipe.policy)
            run.say(f"The model after step {len(done)} is in {run.folder / 'model'}")
    seconds = time.perf_counter() - start
    after = summarize(recipe.evaluate("after"))
    summary = {
        "before": before.means,
        "after": after.means,
        "intervals": {"before": before.intervals, "after": after.intervals},
        "steps": len(done),
        "train_seconds": seconds,
        **run.notes,
    }
    run.write("summary.json", summary)
    print_table(run.console, "Held-out results", {"before": before, "after": after})
    return summary
