"""A run's folder: starting or resuming in it, and what a run writes there."""

import json
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlkern.options import InputError
from rlkern.train import files
from rlkern.train.ranks import Ranks

_LOCK = "run.lock"
_INTERVALS = ("eval_steps", "save_steps", "checkpoint_steps")


class Folder:
    """Where a run is recorded. Nothing in it changes until `opened`, so bad input loses nothing.

    All ranks call its methods together, and only the first one reads or writes.
    """

    def __init__(self, ranks: Ranks, given: str | None, *, resume: bool) -> None:
        self.ranks, self.given, self.resume = ranks, given, resume
        self.path = Path(given or "runs").expanduser().absolute()
        self.record, self.finished, self.trained = ranks.lead(self._read, self.path)

    @property
    def first_format(self) -> int:
        """The format in which the run was started."""
        if not (self.record and self.trained):
            return files.FORMAT_VERSION
        return self.record.get("first_format", self.record["format"])

    def _read(self) -> tuple[dict[str, Any] | None, bool, bool]:
        """The record of a run in the folder, whether it is finished, and whether it took a step."""
        path = self.path
        if self.given is None or not path.exists():
            return None, False, False
        record = files.read_record(path) if path.is_dir() else None
        if record is None:
            unstarted = {path / _LOCK, files.partial_name(path / "run.json")}
            if path.is_file() or set(path.iterdir()) - unstarted:
                raise InputError(f"output_dir {self.given} is in use; give a new or empty folder")
            return None, False, False
        finished, log = (path / "summary.json").exists(), path / "metrics.jsonl"
        trained = finished or (log.exists() and log.stat().st_size > 0)
        trained = trained or any(path.glob("checkpoints/*/state.json")) or any(path.glob("model*"))
        if trained and not self.resume:
            raise InputError(
                f"output_dir {self.given} is in use; give a new or empty folder, or --resume"
            )
        if record["format"] == 1 and not finished:
            raise InputError(
                f"{self.given} has format 1, which has no checkpoints; "
                "start a new run from its model"
            )
        return record, finished, trained

    def _changed(self, settings: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The old and new value of each setting that differs from the record's."""
        was, now = (
            files.stored(files.saved_settings(self.record)) if self.record else {},
            files.stored(settings),
        )
        return {
            name: (was[name], value)
            for name, value in now.items()
            # An option that repeats is saved as a list, and was once saved as one value.
            if name in was and value not in (was[name], [was[name]] if was[name] else [])
        }

    def has_work(self, recipe: str, settings: Mapping[str, Any], free: Collection[str]) -> bool:
        """False for a finished run that is given no more steps. Refuses what would change a run."""
        if not (self.record and self.trained):
            return True
        if self.record["recipe"] != recipe:
            raise InputError(
                f"{self.given} holds a run of {self.record['recipe']}, not of {recipe}"
            )
        changed = self._changed(settings)
        for name, (was, now) in changed.items() if self.record["format"] > 1 else ():
            if name not in free:
                raise InputError(f"a resumed run cannot change {name} from {was!r} to {now!r}")
        if not self.finished:
            return True
        longer = any(name.endswith(("_steps", "epochs")) for name in changed.keys() - _INTERVALS)
        if longer and not self.ranks.lead((self.path / "checkpoints").exists, self.path):
            raise InputError(
                f"{self.given} has no checkpoint to go on from; "
                f"start a new run with --model {self.path / 'model'} and another --seed"
            )
        return longer

    @contextmanager
    def opened(
        self,
        recipe: str,
        settings: Mapping[str, Any],
        free: Collection[str],
        inputs: Mapping[str, str],
    ) -> Iterator[None]:
        """Takes the folder. `inputs` are digests of what a resumed run must find unchanged."""
        with ExitStack() as stack:

            def take() -> Path:
                path = self.path if self.given else self._new(recipe)
                path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(path / _LOCK, blocking=False))
                except Timeout:
                    raise InputError(f"another process is training in {path}") from None
                if self._read() != (self.record, self.finished, self.trained):
                    raise InputError(f"another process has trained in {path} since this one began")
                self._check_inputs(self._changed(settings).keys() - free, inputs)
                return path

            self.path = self.ranks.lead(take, self.path)
            yield

    def _new(self, recipe: str) -> Path:
        name = f"{recipe.rpartition(':')[2].split()[0]}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in count(1):
            with suppress(FileExistsError):
                (path := self.path / (name if number == 1 else f"{name}-{number}")).mkdir(
                    0o777, True
                )
                break
        return path

    def _check_inputs(self, changed_settings: Collection[str], inputs: Mapping[str, str]) -> None:
        if not self.record:
            return
        digests = self.record["inputs"]
        # Format 2 digested rows in another way. `migration` checks those.
        parts = [p for p in inputs if self.record["format"] > 2 or p in ("model", "corpus")]
        changed = [part for part in parts if digests.get(part) != inputs[part]]
        if changed and self.trained:
            raise InputError(
                f"the {changed[0]} input has changed since the run in {self.given} began"
            )
        if not self.trained:  # a run that failed before its first step starts again
            stale = changed or changed_settings
            files.remove(self.path / ("checkpoints" if stale else "checkpoints/before.json"))

    def write_record(
        self, recipe: str, settings: Mapping[str, Any], inputs: Mapping[str, str]
    ) -> None:
        """From here on the run counts as unfinished."""
        record = {"format": files.FORMAT_VERSION, "first_format": self.first_format}
        home = (self.record or {}).get("working_dir") if self.trained else None
        config = files.stored(settings)
        described = {"recipe": recipe, "config": config, "inputs": inputs}
        described["working_dir"] = home or os.getcwd()
        self.ranks.lead(lambda: files.remove(self.path / "summary.json"), self.path)
        self.write("run.json", json.dumps(record | described, indent=2) + "\n")
        # Without the folder, so that `--config` starts a new run.
        self.write("config.yaml", yaml.safe_dump(config | {"output_dir": None}, sort_keys=False))

    def write(self, name: str, text: str) -> None:
        self.ranks.lead(lambda: files.write_text(self.path / name, text), self.path / name)

    def write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, files.json_lines(rows) if self.ranks.leads else "")

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.ranks.lead(lambda: files.append(self.path / name, rows), self.path / name)

    def read(self, name: str) -> str | None:
        path = self.path / name
        return self.ranks.lead(lambda: path.read_text("utf-8") if path.exists() else None, path)

    def kept(
        self,
        name: str,
        compute: Callable[[], Any],
        enough: Callable[[Any], bool] = lambda value: True,
    ) -> Any:
        """`compute()`, as JSON gives it back. A resumed run reads it from the folder instead.

        It is computed again if what was kept is not `enough`, as when a run gets more steps.
        """
        name = f"checkpoints/{name}.json"
        if (text := self.read(name)) is None or not enough(json.loads(text)):
            self.write(name, text := json.dumps(compute()))
        return json.loads(text)

    def summary(self) -> dict[str, Any]:
        return self.ranks.lead(lambda: files.read_json(self.path / "summary.json"), self.path)
