"""The one training loop. A recipe collects batches and gives losses; the rest is here."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from rlkern.options import DivergedError
from rlkern.train import folder as files
from rlkern.train.batches import Batch
from rlkern.train.checkpoints import Checkpoints, Position
from rlkern.train.interrupts import deferred
from rlkern.train.report import Summary, by_name, print_table, summarize
from rlkern.train.run import Run
from rlkern.train.update import Loss, Optimizer, accumulate


@dataclass(frozen=True)
class Work:
    steps: int
    learning_rate: float
    # Batch number n. It depends on n, the weights and the run's seed alone, so a run can resume.
    collect: Callable[[int], Batch]
    loss: Loss
    updates: int = 1  # steps on each batch
    reuse_loss: Loss | None = None  # for the steps after a batch's first


class Stage(NamedTuple):
    name: str
    # Called with the weights that the stage starts from, and again if the stage is resumed.
    prepare: Callable[[], Work]
    evaluation: str | None = "before"  # names the held-out results that are taken before it


class Result(NamedTuple):
    """One held-out row."""

    scores: dict[str, float]
    shown: dict[str, Any]  # its prompt and completion


class Recipe(Protocol):
    """Its constructor reads and checks the data, and then calls `run.load_policy()`."""

    def stages(self) -> Sequence[Stage]: ...

    def evaluate(self, moment: str) -> list[Result]:
        """Every held-out row, over all processes."""


def _log(run: Run, row: dict[str, Any], batch: Batch) -> None:
    for name, values in _merged(run.gather([batch.metrics])).items():
        row[name] = sum(values) / len(values)
    seconds = run.lap()
    row |= {"step_time": sum(seconds.values())} | {f"time/{k}": v for k, v in seconds.items()}
    samples = [{"step": row["step"], "stage": row["stage"], **own} for own in batch.samples]

    def write() -> None:
        files.append(run.folder / "metrics.jsonl", [row])
        files.append(run.folder / "samples.jsonl", samples)

    run.lead(write, run.folder / "metrics.jsonl")
    run.accelerator.log({k: v for k, v in row.items() if k not in ("step", "stage")}, row["step"])


def _merged(parts: Sequence[Any]) -> dict[str, list[float]]:
    names = dict.fromkeys(name for part in parts for name in part if part[name])
    return {name: [value for part in parts for value in part.get(name, ())] for name in names}


def run_steps(run: Run, name: str, work: Work, at: Position, store: Checkpoints) -> None:
    config, optimizer = run.config, Optimizer(run)
    if at.stage_step:
        store.load(at.stage, at.stage_step, optimizer.tensors())
    saved_step, saved_time = at.step, time.monotonic()

    def checkpoint() -> None:
        nonlocal saved_step, saved_time
        # Only between batches, since a batch cannot be collected again from later weights.
        if at.step > saved_step and at.stage_step % work.updates == 0:
            store.save(at, optimizer.tensors())
            saved_step, saved_time = at.step, time.monotonic()

    with run.progress(name, work.steps, at.stage_step) as advance, deferred() as interrupted:
        while at.stage_step < work.steps:
            run.lap()
            number, again = divmod(at.stage_step, work.updates)
            try:
                if not again:
                    with run.together():
                        batch = work.collect(number)
                with run.phase("train"):
                    loss = (work.reuse_loss if again else None) or work.loss
                    row: dict[str, Any] = accumulate(run, loss, batch.units)
                with run.phase("optimizer"), run.together():
                    row["grad_norm"] = optimizer.checked_norm(row["loss"], at.step + 1)
            except Exception as error:  # the weights are those of the last step
                if run.all_have(error):
                    if not isinstance(error, DivergedError):
                        checkpoint()
                    _stopped(run, at, saved_step)
                raise
            with run.phase("optimizer"):
                row["learning_rate"] = work.learning_rate * config.rate_factor(
                    at.stage_step, work.steps
                )
                optimizer.step(row["learning_rate"])
            at.step, at.stage_step = at.step + 1, at.stage_step + 1
            row = {"step": at.step, "stage": name, **row}
            _log(run, row, Batch([], batch.metrics) if again else batch)
            at.seconds += row["step_time"]
            advance(
                1,
                "  ".join(f"{k} {row[k]:.3f}" for k in ("loss", "reward", "accuracy") if k in row),
            )
            late = time.monotonic() - saved_time > 60 * config.checkpoint_minutes
            due = late or at.step - saved_step >= (config.checkpoint_steps or work.steps + 1)
            votes = run.gather([(due, interrupted.is_set())])
            due, stop = (any(own) for own in zip(*votes, strict=True))
            if stop or (due and at.stage_step < work.steps):
                checkpoint()
            if stop and (saved_step == at.step or at.stage_step == work.steps):
                _stopped(run, at, saved_step)
                raise KeyboardInterrupt


def _stopped(run: Run, at: Position, saved_step: int) -> None:
    if at.step:
        _export(run, "model")
        run.say(f"The model after step {at.step} is in {run.folder / 'model'}.")
    run.say(f"--resume {run.folder} continues from step {saved_step}.")


def _export(run: Run, name: str) -> None:
    weights = run.policy.host_weights(run.leads)

    def write() -> None:
        with files.atomic(run.folder / name) as partial:
            run.policy.save(weights, partial)

    run.lead(write, run.folder / name)


def _evaluate(run: Run, recipe: Recipe, moment: str) -> Summary:
    with run.together():
        results = recipe.evaluate(moment)
    run.write_rows(f"eval-{moment}.jsonl", (own.shown | own.scores for own in results))
    return summarize(by_name([own.scores for own in results]))


def train(run: Run, recipe: Recipe) -> dict[str, Any]:
    """Runs what is left of every stage, saves the model, and returns the summary."""
    run.open()
    store, stages, results = Checkpoints(run), recipe.stages(), {}
    at = store.latest()
    run.notes |= at.notes
    if at.step:
        run.say(f"Resuming after step {at.step}.")
    if at.stage:
        store.load(at.stage, 0, run.policy.trainable())
    for index, stage in enumerate(stages):
        if index and (index, 0) == (at.stage, at.stage_step):
            _export(run, f"model-{stages[index - 1].name}")
        if moment := stage.evaluation:
            results[moment] = Summary(*run.kept(moment, partial(_evaluate, run, recipe, moment)))
        if index == at.stage:
            start = time.perf_counter()
            with run.together():
                work = stage.prepare()
            at.seconds += time.perf_counter() - start
            run_steps(run, stage.name, work, at, store)
            del work  # and its reference model
            at.stage, at.stage_step = index + 1, 0
            store.save(at, run.policy.trainable())
    _export(run, "model")
    results["after"] = _evaluate(run, recipe, "after")
    summary = {
        **{moment: own.means for moment, own in results.items()},
        "intervals": {moment: own.intervals for moment, own in results.items()},
        "steps": at.step,
        "train_seconds": at.seconds,
        **run.notes,
    }
    run.write("summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    store.clear()
    run.say(f"The model after step {at.step} is in {run.folder / 'model'}")
    print_table(run.console, "Held-out results", results)
    return summary
