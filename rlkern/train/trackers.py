"""accelerate's experiment trackers, which are off unless named."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from rlkern.options import InputError
from rlkern.train.files import stored


class Trackers:
    def __init__(self, names: str | None) -> None:
        self.names = [name.strip() for name in (names or "").split(",") if name.strip()]
        installed = list(map(str, get_available_trackers())) if self.names else []
        if missing := [name for name in self.names if name not in installed]:
            found = ", ".join(installed) or "none"
            raise InputError(f"report_to names {missing[0]!r}; the installed trackers are: {found}")
        self._accelerator: Any = None

    @contextmanager
    def started(self, folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
        if self.names:
            on_cpu = not torch.cuda.is_available()
            self._accelerator = Accelerator(cpu=on_cpu, log_with=self.names, project_dir=folder)
            plain = {
                k: v if isinstance(v, int | float) else str(v) for k, v in stored(settings).items()
            }
            self._accelerator.init_trackers("rlkern", plain)
        try:
            yield
        finally:
            for tracker in self._accelerator.trackers if self._accelerator else ():
                tracker.finish()
            self._accelerator = None

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if self._accelerator:
            self._accelerator.log(dict(metrics), step)
