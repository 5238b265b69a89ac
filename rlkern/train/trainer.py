"""The Python entry point: a model, its settings, and `fit`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

from rlkern import tuner
from rlkern.kernels.tensors import keep_freed_memory
from rlkern.models.loading import DEFAULT_MODEL
from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.options import InputError, did_you_mean
from rlkern.rollout.runner import derived_seed
from rlkern.rollout.sampler import Sampler, make_sampler
from rlkern.train.algorithm import Algorithm
from rlkern.train.config import RunConfig, SamplingConfig, picked
from rlkern.train.examples import Example, digest
from rlkern.train.folder import Folder
from rlkern.train.loop import Loop
from rlkern.train.ranks import Ranks
from rlkern.train.recipe import Recipe
from rlkern.train.screen import Clock, Screen
from rlkern.train.splits import split
from rlkern.train.trackers import Trackers


def _record(config: Any, prefix: str = "") -> tuple[dict[str, Any], set[str]]:
    """A config's settings, and the names of those that a resumed run may change."""
    settings = {prefix + entry.name: getattr(config, entry.name) for entry in fields(config)}
    for name in {prefix + "data", prefix + "eval_data"} & settings.keys():
        settings[name] = settings[name] if isinstance(settings[name], str | None) else "in memory"
    return settings, {prefix + entry.name for entry in fields(config) if entry.metadata.get("free")}


class Trainer:
    """Trains one model with one algorithm or several in turn, on one device or under torchrun.

    `model` is a hub name, a folder or a loaded model, which is trained in place. `settings` have
    the command line's names, and those of an algorithm are the defaults of every stage. After
    `fit`, `model` is the trained model, or its folder, and another `fit` goes on from it.
    """

    policy: Policy  # during `fit`, once the data has been checked

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        **settings: Any,
    ) -> None:
        named = (
            model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
        )
        shared = picked(settings, RunConfig)
        self.config = RunConfig(model=named, output_dir=output_dir, **shared)  # type: ignore[arg-type]
        self.defaults = {name: value for name, value in settings.items() if name not in shared}
        if resume and not output_dir:
            raise InputError("resume needs an output_dir")
        self.model, self.tokenizer = model, tokenizer
        self.ranks = Ranks()
        self.screen, self.clock = Screen(quiet=not self.ranks.leads), Clock(self.ranks.device)
        self.trackers = Trackers(self.config.report_to)
        self.folder = Folder(self.ranks, self.config.output_dir, resume=resume)
        self.notes: dict[str, Any] = {}  # counts for summary.json
        self.inputs: dict[str, str] = {}  # digests of what a resumed run must find unchanged
        self.held_out: list[Example] = []  # of every `fit` so far; none of them is trained on
        self._recipe: tuple[str, Recipe] | None = None
        self._fits = 0
        disable_progress_bar()
        if self.ranks.device.type == "cpu":
            keep_freed_memory()

    @classmethod
    def run_recipe(cls, name: str, recipe: Recipe, *, resume: bool = False) -> dict[str, Any]:
        trainer = cls(**vars(recipe), resume=resume)
        trainer._recipe = name, recipe
        if trainer.folder.has_work(name, *_record(recipe)) or recipe.dry_run:
            return recipe.train(trainer)
        return trainer._finished()

    def fit(self, *stages: Any, evaluated_by: Algorithm | None = None) -> dict[str, Any]:
        """Runs each algorithm in turn, saves the model, and returns what summary.json holds.

        The held-out rows and their metrics are those of `evaluated_by`, or else of the last stage.
        """
        algorithms = list(stages[0] if stages and isinstance(stages[0], list | tuple) else stages)
        if not algorithms or not all(isinstance(stage, Algorithm) for stage in algorithms):
            raise TypeError("fit takes one or more algorithms, such as rlkern.GRPO(data)")
        evaluator = evaluated_by or algorithms[-1]
        self._begin(algorithms, evaluator)
        name, settings, free = self._described(algorithms)
        has_work = self.folder.has_work(name, settings, free)
        examples, held = split(self, algorithms, evaluator)
        with self.loaded(), ExitStack() as stack:
            held = self._encode(algorithms, evaluator, examples, held)
            self.policy.plan_run(sum(s.planned_tokens() for s in algorithms) // self.ranks.count)
            facts = self._facts(algorithms, evaluator, len(held))
            if self.config.dry_run:
                self.screen.facts(facts)
                return self._dry_run(algorithms)
            stack.enter_context(self.folder.opened(name, settings, free, self.inputs))
            stack.enter_context(self.ranks.interrupts.handled())
            loop = Loop(self, algorithms, evaluator, held)
            if has_work:
                self.folder.write_record(name, settings, self.inputs)
                self._tune()
                stack.enter_context(self.trackers.started(self.folder.path, settings))
                self.screen.facts(facts | {"folder": self.folder.path})
                summary = loop.run()
            else:
                loop.restore()
                summary = self._finished()
        if isinstance(self.model, str | os.PathLike):
            self.model, self.tokenizer = str(self.folder.path / "model"), None
        self.ranks.wait()
        return summary

    def _tune(self) -> None:
        """The choice stays with the run, so that resuming keeps its arithmetic."""
        head, enabled = self.policy.head, self.config.tune and self.config.backend == "auto"
        shape = tuner.shape_of(head.linear, self.policy.dtype, head.softcap)
        kept = partial(self.folder.kept, "kernels")
        tuner.start(self.ranks.device, shape, enabled=enabled, kept=kept)

    def _begin(self, stages: Sequence[Algorithm], evaluator: Algorithm) -> None:
        given = self.config.output_dir
        if self._fits:  # a later fit is a run of its own
            given, self.inputs = given and str(Path(given, f"fit-{self._fits + 1}")), {}
        self.folder, self.notes = Folder(self.ranks, given, resume=self.folder.resume), {}
        if len({stage.name for stage in stages}) < len(stages):
            raise InputError("two stages have the same name; give one of them name=")
        known = {entry.name for stage in (*stages, evaluator) for entry in fields(stage.Config)}
        for key in sorted(self.defaults.keys() - known) if not (self._recipe or self._fits) else ():
            hint = did_you_mean(key, [*known, *vars(self.config)])
            raise InputError(f"{key} is not a setting of Trainer or of these stages{hint}")
        for stage in (*stages, evaluator):
            stage.attach(self)

    def _described(self, stages: Sequence[Algorithm]) -> tuple[str, dict[str, Any], set[str]]:
        """The run's name and settings for run.json, and those that a resumed run may change."""
        if self._recipe:
            return self._recipe[0], *_record(self._recipe[1])
        settings, free = _record(self.config)
        for stage in stages:
            prefix = f"{stage.name}." if len(stages) > 1 else ""
            more, more_free = _record(stage.config, prefix)
            settings |= more | {prefix + name: names for name, names in stage.functions().items()}
            free |= more_free
        return "+".join(stage.name for stage in stages) + " (Python)", settings, free

    @contextmanager
    def loaded(self, *, trained: bool = True) -> Iterator[None]:
        """Sets `policy`. A user's loaded model is handed back at the end."""
        config = self.config
        fsdp = config.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        targets = [name for names in config.lora_targets for name in names.split(",") if name]
        changed: Any = {"fsdp": fsdp and self.ranks.count > 1, "lora_targets": tuple(targets)}
        tuning = Tuning(**picked(vars(config), Tuning) | changed)
        given = Path(self.model) if isinstance(self.model, os.PathLike) else self.model
        self.policy = Policy.load(
            given, self.ranks.device, tuning, tokenizer=self.tokenizer, trained=trained
        )
        in_step = True
        try:
            self.policy.system_prompt = config.system_prompt
            self.policy.template_kwargs = config.chat_template_kwargs
            self.inputs["model"] = self.policy.fingerprint
            yield
            self._fits += not config.dry_run
        except BaseException as error:
            in_step = self.ranks.all_have(error)
            raise
        finally:
            if in_step:
                self.policy.close()
            del self.policy
            if close := getattr(vars(self).pop("sampler", None), "close", None):
                close()

    @cached_property
    def sampler(self) -> Sampler:
        return make_sampler(self.config.sampler, self.policy, self.config.sample_batch_size)

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """A round of sampling from the policy as it is now. Every rank enters it together."""
        with self.clock.phase("sample"), ExitStack() as stack:
            with self.ranks.in_step():
                stack.enter_context(self.sampler.loaded())
            yield self.sampler

    def seeds(self, count: int, *key: object) -> list[int]:
        """A seed for each of `count` rows, from the run's seed and `key` alone."""
        return [derived_seed(self.config.seed, *key, row) for row in range(count)]

    @property
    def head_options(self) -> dict[str, Any]:
        """What each of rlkern's losses takes for this model's head."""
        chosen = {"backend": self.config.backend, "memory_budget": self.config.memory_budget}
        return self.policy.head.options | chosen | {"accumulate_grad": True}

    def _encode(
        self,
        stages: Sequence[Algorithm],
        evaluator: Algorithm,
        examples: Mapping[Algorithm, list[Example]],
        held: list[Example],
    ) -> list[Example]:
        """Gives each stage its examples, and returns the held-out ones."""
        for stage, read in examples.items():
            part = "train" if stage is evaluator else f"{stage.name}_train"
            stage.examples = stage.encode(read, part)
            self.inputs[part] = digest(example.facts() for example in stage.examples)
            self.policy.with_tools |= any(example.prompt.tools for example in stage.examples)
        for stage in stages:
            stage.examples = (stage if stage in examples else evaluator).examples
        held = evaluator.encode(held, "held_out")
        self.inputs["held_out"] = digest(example.facts() for example in held)
        return held

    def _facts(
        self, stages: Sequence[Algorithm], evaluator: Algorithm, held: int
    ) -> dict[str, Any]:
        """The opening summary."""
        ranks, rows = self.ranks, ", ".join(f"{s.name} {len(s.examples):,}" for s in stages)
        samples = any(isinstance(stage.config, SamplingConfig) for stage in (*stages, evaluator))
        return {
            "model": ": ".join(filter(None, [self.config.model, self.policy.describe()])),
            "device": f"{ranks.device}, {ranks.count} ranks" if ranks.count > 1 else ranks.device,
            "forward": self.policy.path,
            **({"sampler": self.sampler.path} if samples else {}),
            "rows": f"{rows}; {held:,} held out",
        }

    def _dry_run(self, stages: Sequence[Algorithm]) -> dict[str, Any]:
        for stage in stages:
            with self.ranks.interruptible():
                shown = stage.preview()
            for title, trajectory in shown:
                self.screen.say(f"\n--- {stage.name}: {title}")
                self.screen.marked(self.policy.chat.marked(trajectory.prompt, trajectory.runs))
        self.screen.say("\nTokens between ⟦ and ⟧ are trained on. Nothing was trained or saved.")
        return self.notes

    def _finished(self) -> dict[str, Any]:
        self.screen.say("The run is finished. To train on, resume it with a larger --max-steps.")
        return self.folder.summary()
