"""One training run: a job with a folder, which it starts or resumes."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self

import yaml
from accelerate.tracking import get_available_trackers
from filelock import FileLock, Timeout

from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.options import InputError
from rlkern.train import folder as files
from rlkern.train.config import TrainConfig
from rlkern.train.job import Job

_LOCK = "run.lock"


class Run(Job):
    config: TrainConfig

    def __init__(self, name: str, config: TrainConfig, resume: bool = False) -> None:
        trackers = [own.strip() for own in (config.report_to or "").split(",") if own.strip()]
        installed = [str(tracker) for tracker in get_available_trackers()] if trackers else []
        if missing := [tracker for tracker in trackers if tracker not in installed]:
            found = ", ".join(installed) or "none"
            raise InputError(f"report_to names {missing[0]!r}; the installed trackers are: {found}")
        super().__init__(config, log_with=trackers or None, project_dir=".")
        self.name, self._exits = name, ExitStack()
        stamped = self.gather([f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"])[0]
        self.folder = Path(config.output_dir or stamped)
        self.accelerator.project_configuration.logging_dir = str(self.folder)
        self.record = self.lead(lambda: self._existing(resume), self.folder)
        self.finished = self.lead((self.folder / "summary.json").exists, self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        with self._exits:
            for tracker in self.accelerator.trackers:
                tracker.finish()
            if kind is None:
                self.close()

    def _existing(self, resume: bool) -> dict[str, Any] | None:
        """The record of the run to resume. Without one, the folder must be unused."""
        folder = self.folder
        record = files.read_record(folder) if resume else None
        if record is None:
            unstarted = {folder / _LOCK, files.partial_name(folder / "run.json")}
            if folder.exists() and (folder.is_file() or set(folder.iterdir()) - unstarted):
                hint = ", or --resume" if (folder / "run.json").exists() else ""
                raise InputError(f"output_dir {folder} is in use; give a new or empty folder{hint}")
            return None
        if record["format"] == 1 and not (folder / "summary.json").exists():
            raise InputError(
                f"{folder} has format 1, which has no checkpoints; start a new run from its model"
            )
        for field in fields(self.config) if record["format"] > 1 else ():
            was, now = (
                record["config"].get(field.name, field.default),
                getattr(self.config, field.name),
            )
            if was != now and not field.metadata["free"]:
                raise InputError(
                    f"a resumed run cannot change {field.name} from {was!r} to {now!r}"
                )
        return record

    def load_policy(self) -> Policy:
        config = self.config
        fsdp = config.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        tuning = Tuning(
            config.lora_rank,
            config.lora_alpha,
            config.gradient_checkpointing,
            fsdp and self.count > 1,
            config.liger,
            config.seed,
        )
        return self.use(Policy.load(config.model, self.device, tuning))

    @property
    def eval_temperature(self) -> float:
        own = self.config.eval_temperature
        return self.config.temperature if own is None else own

    def open(self) -> None:
        """Takes the folder, once the data and the models have proved sound."""
        self.lead(self._open, self.folder)
        settings = {name: "" if own is None else own for name, own in asdict(self.config).items()}
        self.accelerator.init_trackers("rlkern", settings)

    def _open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._exits.enter_context(FileLock(self.folder / _LOCK, blocking=False))
        except Timeout:
            raise InputError(f"another process is training in {self.folder}") from None
        record = self._existing(self.record is not None)  # it may have changed since
        for part, digest in self.inputs.items():
            if record and record["inputs"].get(part) != digest:
                raise InputError(
                    f"the {part} input has changed since the run in {self.folder} began"
                )
        settings = asdict(self.config)
        record = {"format": files.FORMAT_VERSION, "recipe": self.name}
        record |= {"config": settings, "inputs": self.inputs}
        files.write_text(self.folder / "run.json", json.dumps(record, indent=2) + "\n")
        # Without the folder, so that `--config` starts a new run.
        text = yaml.safe_dump(settings | {"output_dir": None}, sort_keys=False)
        files.write_text(self.folder / "config.yaml", text)

    def write(self, name: str, text: str) -> None:
        self.lead(lambda: files.write_text(self.folder / name, text), self.folder / name)

    def write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, files.json_lines(rows) if self.leads else "")

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, as JSON gives it back. A resumed run reads it from the folder instead."""
        path = self.folder / "checkpoints" / f"{name}.json"
        text = self.lead(lambda: path.read_text(encoding="utf-8") if path.exists() else None, path)
        if text is None:
            self.write(f"checkpoints/{path.name}", text := json.dumps(compute()))
        return json.loads(text)
