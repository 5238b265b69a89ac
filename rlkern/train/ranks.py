"""The ranks of a run, and how a failure or a signal on one of them stops them all."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors import SafetensorError

from rlkern.options import InputError, RunError
from rlkern.train.interrupts import Interrupted, Interrupts

T = TypeVar("T")
# One rank may sample, or wait for a reward, far longer than NCCL's default of 10 minutes.
TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class _Failure:
    error: BaseException


def _leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class Ranks:
    """The processes that torchrun or accelerate started, or just this one.

    Each takes its `share` of the work, and they meet in `gather`. An error inside `together`
    reaches the others at their next meeting, so that all can still save a checkpoint.
    """

    def __init__(self) -> None:
        # With this set, transformers would leave the weights of all but one rank empty.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        if os.environ.get("ACCELERATE_USE_MEGATRON_LM", "").lower() == "true":
            raise InputError("Megatron-LM is not supported; use --fsdp")
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        # Without `cpu`, ranks on a CPU would not join up, and a Mac would use its own GPU.
        self.state = PartialState(cpu=not torch.cuda.is_available(), timeout=TIMEOUT)
        if self.state.distributed_type == "DEEPSPEED":
            raise InputError("DeepSpeed is not supported; use --fsdp")
        self.device: torch.device = self.state.device
        self.count: int = self.state.num_processes
        self.rank: int = self.state.process_index
        self.leads = self.rank == 0
        if self.count > 1 and not joined:
            atexit.register(_leave_group)
        self.interrupts = Interrupts()
        self._known: BaseException | None = None  # a failure that every rank has heard of

    def wait(self) -> None:
        # gloo can abort at exit if one of its threads is still freeing the last gather's tensors.
        self.state.wait_for_everyone()

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part of `items`. `gather` puts the parts back in order."""
        size = len(items)
        return items[size * self.rank // self.count : size * (self.rank + 1) // self.count]

    def gather(self, items: Iterable[T]) -> list[T]:
        mine = list(items)
        with self.interrupts.held():
            gathered: list[Any] = gather_object(mine)
            for item in gathered:
                if isinstance(item, _Failure):
                    self.interrupts.stopping, self._known = True, item.error
                    raise item.error
        return gathered

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error that one rank meets in here is raised by the others' next `gather`."""
        try:
            yield
        except (Exception, Interrupted) as error:
            self.interrupts.stopping = True
            if error is not self._known:
                ours = isinstance(error, InputError | RunError | Interrupted)  # so it pickles
                gather_object([_Failure(error if ours else RunError(f"a rank raised {error!r}"))])
                self._known = error
            raise
        self.gather([])

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """As `together`, for work that changes no weight. A signal stops it at once."""
        with self.together(), self.interrupts.allowed():
            yield

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For collectives, such as FSDP's, which no rank may leave before the others."""
        with self.interrupts.held():
            self.gather([])
            yield

    def all_have(self, error: BaseException) -> bool:
        """Whether every rank is stopping for it, so that they can still work together."""
        return self.count == 1 or error is self._known

    def lead(self, work: Callable[[], T], target: object) -> T:
        """What `work` gives on the first rank, which alone writes files; `target` names them."""
        with self.interrupts.held(), self.together():
            try:
                result = [work()] if self.leads else []
            except (OSError, SafetensorError) as error:
                raise RunError(f"{target} could not be written: {error}") from error
            result = self.gather(result)
        return result[0]
