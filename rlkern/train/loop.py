"""The one training loop. Algorithms give batches and losses; the rest is here."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rlkern.options import DivergedError, InputError, RunError
from rlkern.train import files
from rlkern.train.algorithm import Algorithm
from rlkern.train.batches import Batch
from rlkern.train.checkpoints import Checkpoints
from rlkern.train.evaluate import Summary, print_table, summarize
from rlkern.train.examples import Example
from rlkern.train.interrupts import Interrupted
from rlkern.train.update import Optimizer, accumulate

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer

IDLE_START = 20  # a stage whose first steps all have nothing to learn from stops after so many
_IDLE_NOTICE = 5  # steps in a row


class Loop:
    """Runs what is left of every stage, with its logs, evaluations and checkpoints."""

    optimizer: Optimizer | None = None  # of the stage that is running
    batch: Batch

    def __init__(
        self,
        trainer: "Trainer",
        stages: Sequence[Algorithm],
        evaluator: Algorithm,
        held: Sequence[Example],
    ) -> None:
        self.trainer, self.stages, self.evaluator, self.held = trainer, stages, evaluator, held
        self.ranks, self.folder, self.say = trainer.ranks, trainer.folder, trainer.screen.say
        self.checkpoints = Checkpoints(self.folder)
        self.at = at = self.checkpoints.latest()
        self.saved_step, self.saved_time = at.step, time.monotonic()
        trainer.notes |= at.notes
        at.notes = trainer.notes
        if at.stage_step and (limit := stages[at.stage].config.max_steps) and limit < at.stage_step:
            raise InputError(f"max_steps is {limit}, but the run has taken {at.stage_step} steps")

    def restore(self) -> None:
        """Gives the policy the weights of a finished run."""
        self.checkpoints.load(self.at.stage, self.at.stage_step, self.trainer.policy.trainable())

    def run(self) -> dict[str, Any]:
        """Returns the summary."""
        at, results = self.at, dict[str, Summary]()
        self.checkpoints.rewind(at)
        if at.step:
            self.say(f"Resuming after step {at.step}.")
        if at.stage:
            self.checkpoints.load(at.stage, 0, self.trainer.policy.trainable())
        for index, stage in enumerate(self.stages):
            starts = (index, 0) == (at.stage, at.stage_step)
            if index and starts:
                self._export(f"model-{self.stages[index - 1].name}")
            if stage.evaluate_before:
                moment = f"after-{self.stages[index - 1].name}" if results else "before"
                kept = self.folder.kept(moment, lambda: self._evaluate(moment))  # noqa: B023
                results[moment] = Summary(*kept)
                if starts:
                    self._log_held_out(results[moment])
            if index == at.stage:
                self._run_stage(stage, last=stage is self.stages[-1])
        self._export("model")
        results["after"] = self._evaluate("after")
        self._log_held_out(results["after"])
        return self._finish(results)

    def _run_stage(self, stage: Algorithm, *, last: bool) -> None:
        trainer, at, start = self.trainer, self.at, time.perf_counter()
        try:
            with self._saving_on_error():
                stage.prepare()
            at.seconds += time.perf_counter() - start
            optimizer = Optimizer(trainer.policy, stage.config)
            if at.stage_step:
                self.checkpoints.load(at.stage, at.stage_step, optimizer.tensors())
            if at.batches:
                self.batch = self._saved_batch(stage)
            self.optimizer = optimizer
            with trainer.screen.progress(stage.name, stage.steps, at.stage_step) as advance:
                while at.stage_step < stage.steps:
                    self._evaluate_if_due()
                    row = self._step(stage, optimizer)
                    shown = (f"{k} {row[v]:.3g}" for k, v in stage.step_line.items() if v in row)
                    advance(1, "  ".join(shown))
                    self._watch_signal(stage)
                    self._save_if_due(stage)
            if last:  # with the optimiser, so that the run can be given more steps
                self._checkpoint()
            else:
                at.stage, at.stage_step, at.idle_steps, at.batches = at.stage + 1, 0, 0, []
                self.checkpoints.save(at, trainer.policy.trainable())
                self.saved_step = at.step
        finally:
            self.optimizer = None
            stage.release()

    def _step(self, stage: Algorithm, optimizer: Optimizer) -> dict[str, Any]:
        trainer, clock, at = self.trainer, self.trainer.clock, self.at
        clock.lap()
        number, stage.update = divmod(at.stage_step, stage.updates)
        if not stage.update:
            with self._saving_on_error():
                self.batch = stage.batch(number)
        with self._saving_on_error(interruptible=False):
            with clock.phase("train"):
                budget = trainer.config.micro_batch_tokens
                metrics = accumulate(
                    self.ranks, trainer.policy, stage.loss, self.batch.samples, budget
                )
            with clock.phase("optimizer"), self.ranks.together():
                metrics["grad_norm"] = optimizer.checked_norm(metrics["loss"], at.step + 1)
        with clock.phase("optimizer"):
            metrics["learning_rate"] = stage.config.rate(at.stage_step, stage.steps)
            optimizer.step(metrics["learning_rate"])
        at.step, at.stage_step = at.step + 1, at.stage_step + 1

        metrics |= _means(self.ranks.gather([self.batch.metrics]))
        seconds = clock.lap()
        metrics["step_time"] = sum(seconds.values())
        metrics |= {f"time/{phase}": value for phase, value in seconds.items()}
        at.seconds += metrics["step_time"]
        place = {"step": at.step, "stage": stage.name}
        self.folder.append("metrics.jsonl", [place | metrics])
        logs = () if stage.update else self.batch.logs
        self.folder.append("samples.jsonl", [place | dict(log) for log in logs])
        trainer.trackers.log(metrics, at.step)
        return metrics

    def _watch_signal(self, stage: Algorithm) -> None:
        """Says when steps teach nothing, and stops a stage that has never had a signal."""
        at, reason = self.at, self.batch.no_signal
        at.idle_steps = at.idle_steps + 1 if reason else 0
        if not reason:
            return
        counts = at.notes.setdefault("steps_without_signal", {})
        counts[reason] = counts.get(reason, 0) + 1
        if at.idle_steps == at.stage_step == IDLE_START:
            with self._saving_on_error():
                raise RunError(f"in each of the first {IDLE_START} steps of {stage.name}, {reason}")
        if at.idle_steps % _IDLE_NOTICE == 0:
            self.say(f"No signal for {at.idle_steps} steps: {reason}.")

    def _save_if_due(self, stage: Algorithm) -> None:
        config, at = self.trainer.config, self.at
        if keeps := bool(config.save_steps and at.step % config.save_steps == 0):
            self._export(f"model-step-{at.step}")
        late = time.monotonic() - self.saved_time > 60 * config.checkpoint_minutes
        counted = config.checkpoint_steps and at.step - self.saved_step >= config.checkpoint_steps
        if any(self.ranks.gather([keeps or late or counted])) and at.stage_step < stage.steps:
            self._checkpoint()

    def _checkpoint(self) -> None:
        at = self.at
        if not self.optimizer or at.step == self.saved_step:
            return
        # A batch that has updates left cannot be collected again from later weights.
        unfinished = at.stage_step % self.stages[at.stage].updates
        at.batches = self.ranks.gather([asdict(self.batch)]) if unfinished else []
        self.checkpoints.save(at, self.optimizer.tensors())
        self.saved_step, self.saved_time = at.step, time.monotonic()

    def _saved_batch(self, stage: Algorithm) -> Batch:
        saved, ranks = self.at.batches, self.ranks
        if len(saved) == ranks.count:
            mine = saved[ranks.rank]
        else:
            samples = ranks.share([sample for batch in saved for sample in batch["samples"]])
            metrics = {k: [v] for k, v in _means([batch["metrics"] for batch in saved]).items()}
            mine = saved[0] | {"samples": samples, "metrics": metrics}
        return Batch(**mine | {"samples": list(map(stage.Sample.from_json, mine["samples"]))})

    @contextmanager
    def _saving_on_error(self, *, interruptible: bool = True) -> Iterator[None]:
        """For work during which the weights are those of the last step."""
        try:
            if interruptible:
                with self.ranks.interruptible():
                    yield
            else:
                yield
        except (Exception, Interrupted) as error:
            if self.ranks.all_have(error):
                self.ranks.interrupts.stopping = True
                if not isinstance(error, DivergedError):
                    self._checkpoint()
                if self.at.step and self.optimizer:
                    self._export("model")
                    self.say(
                        f"The model after step {self.at.step} is in {self.folder.path / 'model'}"
                    )
                self.say(f"--resume {self.folder.path} continues from step {self.saved_step}.")
            raise

    def _export(self, name: str) -> None:
        policy, path = self.trainer.policy, self.folder.path / name
        weights = policy.host_weights(self.ranks.leads)

        def write() -> None:
            with files.atomic(path) as partial:
                policy.save(weights, partial, self.trainer.config.save_dtype)

        self.ranks.lead(write, path)

    def _evaluate(self, moment: str | None = None) -> Summary:
        with self._saving_on_error():
            results = self.evaluator.evaluate(self.held)
        if moment:
            self.folder.write_rows(f"eval-{moment}.jsonl", (r.log | r.metrics for r in results))
        return summarize([result.metrics for result in results])

    def _evaluate_if_due(self) -> None:
        at, every = self.at, self.trainer.config.eval_steps
        if every and at.step and at.step % every == 0 and at.evaluated < at.step:
            summary = self._evaluate()
            self._log_held_out(summary)
            shown = "  ".join(f"{name} {value:.3g}" for name, value in summary.means.items())
            self.say(f"held out after step {at.step}  {shown}")

    def _log_held_out(self, summary: Summary) -> None:
        if self.at.evaluated < self.at.step:
            self.at.evaluated = step = self.at.step
            self.folder.append("held-out.jsonl", [{"step": step, **summary.means}])
            self.trainer.trackers.log({f"eval/{k}": v for k, v in summary.means.items()}, step)

    def _finish(self, results: Mapping[str, Summary]) -> dict[str, Any]:
        at = self.at
        summary = {
            **{moment: result.means for moment, result in results.items()},
            "intervals": {moment: result.intervals for moment, result in results.items()},
            "steps": at.step,
            "train_seconds": at.seconds,
            **at.notes,
        }
        self.folder.write("summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
        for reason, count in at.notes.get("steps_without_signal", {}).items():
            self.say(f"{count} of {at.step} steps had no signal: {reason}.")
        self.say(f"The model after step {at.step} is in {self.folder.path / 'model'}")
        print_table(self.trainer.screen.console, "Held-out results", results)
        return summary


def _means(parts: Sequence[Mapping[str, Sequence[float]]]) -> dict[str, float]:
    names = dict.fromkeys(name for part in parts for name in part if part[name])
    merged = {name: [value for part in parts for value in part.get(name, ())] for name in names}
    return {name: sum(values) / len(values) for name, values in merged.items()}
