"""The processes of a run, and how a failure on one of them stops them all."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from safetensors import SafetensorError

from rlkern.options import InputError, RunError

T = TypeVar("T")


@dataclass(frozen=True)
class _Failure:
    error: Exception


class Processes:
    def __init__(self, **options: Any) -> None:
        # With this set, transformers would leave the weights of all but one process empty.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        # Without `cpu`, processes on a CPU would not join up, and a Mac would use its own GPU.
        self.accelerator = Accelerator(cpu=not torch.cuda.is_available(), **options)
        if self.accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM"):
            raise InputError(
                f"{self.accelerator.distributed_type.value} is not supported; use --fsdp"
            )
        self.device: torch.device = self.accelerator.device
        self.count: int = self.accelerator.num_processes
        self.leads: bool = self.accelerator.is_main_process
        self._known: Exception | None = None  # a failure that every process has heard of

    def close(self) -> None:
        # gloo can abort at exit if one of its threads is still freeing the last gather's tensors.
        self.accelerator.wait_for_everyone()
        self.accelerator.state.destroy_process_group()

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of `items`. `gather` puts the parts back in order."""
        rank = self.accelerator.process_index
        return items[len(items) * rank // self.count : len(items) * (rank + 1) // self.count]

    def gather(self, items: Iterable[T]) -> list[T]:
        gathered: list[Any] = gather_object(list(items))
        for item in gathered:
            if isinstance(item, _Failure):
                self._known = item.error
                raise item.error
        return gathered

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error that one process meets in here is raised by the others' next `gather`."""
        try:
            yield
        except Exception as error:
            if error is not self._known:
                ours = isinstance(error, (InputError, RunError))  # others may not pickle
                gather_object(
                    [_Failure(error if ours else RunError(f"a process raised {error!r}"))]
                )
                self._known = error
            raise
        self.gather([])

    def all_have(self, error: Exception) -> bool:
        """Whether every process is stopping for it, so that they can still work together."""
        return self.count == 1 or error is self._known

    def lead(self, work: Callable[[], T], target: object) -> T:
        """What `work` gives on the first process, which alone writes files; `target` names them."""
        with self.together():
            try:
                result = [work()] if self.leads else []
            except (OSError, SafetensorError) as error:
                raise RunError(f"{target} could not be written: {error}") from error
            result = self.gather(result)
        return result[0]
