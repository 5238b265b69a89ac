"""One training run: its processes, its screen and its folder."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers.utils.logging import disable_progress_bar

from rlkern.models.policy import Policy, Tokens
from rlkern.options import InputError
from rlkern.rollout import Sampling, Trajectory, sample
from rlkern.train.config import TrainConfig

T = TypeVar("T")
FORMAT_VERSION = 1


class Run:
    def __init__(self, name: str, config: TrainConfig) -> None:
        gpu = torch.cuda.is_available()
        bf16 = gpu and torch.cuda.is_bf16_supported(False)
        # Without `cpu`, processes on a CPU would not join up, and a Mac would use its own GPU.
        self.accelerator = Accelerator(cpu=not gpu, mixed_precision="bf16" if bf16 else "no")
        if self.accelerator.distributed_type in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            kind = self.accelerator.distributed_type.value
            raise InputError(f"the trainer runs one whole model a process; {kind} is not supported")
        disable_progress_bar()
        self.name, self.config = name, config
        self.leads = self.accelerator.is_main_process
        self.console = Console(quiet=not self.leads, markup=False, highlight=False, emoji=False)
        stamped = self.gather([f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"])[0]
        self.folder = Path(config.output_dir or stamped)
        if self.folder.exists() and (self.folder.is_file() or any(self.folder.iterdir())):
            raise InputError(f"output_dir {self.folder} is in use; give a new or empty folder")
        seed = config.seed * self.accelerator.num_processes + self.accelerator.process_index
        self.generator = torch.Generator().manual_seed(seed)
        self.notes: dict[str, Any] = {}  # counts for summary.json

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of `items`. `gather` puts the parts back in order."""
        rank, world = self.accelerator.process_index, self.accelerator.num_processes
        return items[len(items) * rank // world : len(items) * (rank + 1) // world]

    def gather(self, items: Iterable[T]) -> list[T]:
        return gather_object(list(items))

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[..., None]]:
        """Yields `advance(count, note="")`. A log file gets a line for each note."""
        columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        note_column = TextColumn("{task.description}", markup=False)
        with Progress(*columns, note_column, console=self.console, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total)

            def advance(count: int, note: str = "") -> None:
                bar.update(task, advance=count, description=note)
                if note and not self.console.is_terminal:
                    self.say(f"{title} {bar.tasks[0].completed:.0f}/{total}  {note}")

            yield advance

    def sample(
        self,
        policy: Policy,
        prompts: Sequence[Tokens],
        *,
        evaluating: bool = False,
        top_p: float = 1.0,
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[Trajectory]:
        config, generator, temperature = self.config, self.generator, self.config.temperature
        if evaluating:
            # The same draws before and after, apart from those of training.
            generator = torch.Generator().manual_seed(generator.initial_seed() + (1 << 31))
            temperature = (
                temperature if config.eval_temperature is None else config.eval_temperature
            )
        settings = Sampling(config.max_new_tokens, temperature, top_p, config.sample_batch_size)
        with self.accelerator.autocast():
            return sample(policy, prompts, settings, generator, advance)

    def open_folder(self) -> None:
        self.accelerator.wait_for_everyone()  # every process has seen it empty
        record = {"format": FORMAT_VERSION, "recipe": self.name, "config": asdict(self.config)}
        try:
            if self.leads:
                self.folder.mkdir(parents=True, exist_ok=True)
            self.write("run.json", record)
        except OSError as error:
            raise InputError(f"output_dir {self.folder}: {error}") from None

    def write(self, name: str, record: dict[str, Any]) -> None:
        if self.leads:
            with open(self.folder / name, "x", encoding="utf-8") as file:
                print(json.dumps(record, indent=2, ensure_ascii=False), file=file)

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        if self.leads:
            with open(self.folder / name, "a", encoding="utf-8") as file:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    def save(self, policy: Policy) -> None:
        if self.leads:
            partial = self.folder / "model.partial"
            policy.model.save_pretrained(partial)
            policy.tokenizer.save_pretrained(partial)
            partial.rename(self.folder / "model")
