"""What training and `rlkern eval` share: processes, a screen, a clock and a policy that samples."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers.utils.logging import disable_progress_bar

from rlkern.kernels.tensors import keep_freed_memory
from rlkern.models.policy import Policy
from rlkern.options import imported
from rlkern.rollout.local import Engine
from rlkern.rollout.rollouts import Rollouts, derived_seed
from rlkern.rollout.sampler import Sampler, Sampling
from rlkern.train.config import SamplingConfig
from rlkern.train.processes import Processes


class Job(Processes):
    policy: Policy
    sampler: Sampler

    def __init__(self, config: SamplingConfig, **options: Any) -> None:
        super().__init__(**options)
        disable_progress_bar()
        if self.device.type == "cpu":
            keep_freed_memory()
        self.config = config
        self.make_sampler = imported("sampler", config.sampler) if config.sampler else Engine
        self.console = Console(quiet=not self.leads, markup=False, highlight=False, emoji=False)
        self.notes: dict[str, Any] = {}  # counts for summary.json
        self.inputs: dict[str, str] = {}  # digests of what a resumed run must find unchanged
        self.seconds: dict[str, float] = defaultdict(float)  # by phase
        self._phase, self._since = "other", time.perf_counter()

    def use(self, policy: Policy) -> Policy:
        self.policy, self.sampler = policy, self.make_sampler(policy)
        self.inputs["model"] = policy.fingerprint
        return policy

    def seeds(self, count: int, *key: object) -> list[int]:
        """A seed for each of `count` rows, from the run's seed and `key` alone."""
        return [derived_seed(self.config.seed, *key, row) for row in range(count)]

    @contextmanager
    def rollouts(self, temperature: float, top_p: float = 1.0) -> Iterator[Rollouts]:
        """Sampling from the policy as it is now. Every process enters this together."""
        settings = Sampling(temperature, top_p)
        with self.together(), self.phase("sample"), self.sampler.loaded():
            yield Rollouts(self.policy, self.sampler, settings, self.config.sample_batch_size)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the time inside towards `name`, and not towards the phase around it."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, name: str) -> str:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now, before = time.perf_counter(), self._phase
        self.seconds[before] += now - self._since
        self._phase, self._since = name, now
        return before

    def lap(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        self._switch(self._phase)
        seconds, self.seconds = self.seconds, defaultdict(float)
        return seconds

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields `advance(count, note="")`. A log file gets a line for each note."""
        columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        note_column = TextColumn("{task.description}", markup=False)
        with Progress(*columns, note_column, console=self.console, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total, completed=done)

            def advance(count: int, note: str = "") -> None:
                bar.update(task, advance=count, description=note)
                if note and not self.console.is_terminal:
                    self.say(f"{title} {bar.tasks[0].completed:.0f}/{total}  {note}")

            yield advance
