"""The files of a run. Whatever is written whole appears at once or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from typing import Any

from rlkern.options import InputError
from rlkern.rewards.service import redacted

FORMAT_VERSION = 3
LOGS = ("metrics.jsonl", "samples.jsonl", "held-out.jsonl")  # the only files that grow
_SOURCES = ("data", "corpus", "model", "verifier", "judge")  # the ends of settings' names
# What a run did before its format had these settings, where that is not their default.
_IMPLIED = {(2, "hybrid-dpo"): {"balance": False, "sft_weight": 0.0}}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_record(folder: str | Path) -> dict[str, Any] | None:
    """run.json, or None if no run has started in the folder."""
    path = Path(folder, "run.json")
    if not path.exists():
        return None
    record = read_json(path)
    if not (isinstance(record, dict) and {"format", "recipe", "config"} <= record.keys()):
        raise InputError(f"{path} is not the record of an rlkern run")
    if record["format"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format {record['format']}, which needs a later rlkern")
    return record


def stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as JSON holds them, with no secret from a URL."""
    safe = {
        name: redacted(value) if name.endswith("_url") and value else value
        for name, value in settings.items()
    }
    return json.loads(json.dumps(safe, default=lambda value: type(value).__name__))


def saved_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings. A relative path that is not found here is taken from where it began."""
    settings = _IMPLIED.get((record["format"], record["recipe"]), {}) | record["config"]
    home = Path(record.get("working_dir", "."))
    for name, value in settings.items():
        if name.endswith(_SOURCES) and value and isinstance(value, str):
            path = value.partition(":")[0] if name.endswith(_SOURCES[:2]) else value  # a split
            if not glob(path) and glob(path, root_dir=home):
                settings[name] = str(home / value)
    return settings


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def remove(path: Path) -> None:
    """Renames first, so that a kill cannot leave half of it under its own name."""
    if path.exists():
        _delete(doomed := path.with_name(path.name + ".old"))
        _delete(path.rename(doomed))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields where to write a file or a folder, which then takes the place of `path`."""
    _delete(partial := partial_name(path))
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            _sync(written)
        if path.is_dir():
            remove(path)
        partial.replace(path)
        _sync(path.parent)
    finally:
        _delete(partial)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        file.write(json_lines(rows))


def log_sizes(folder: Path) -> dict[str, int]:
    """For `rewind`. What is counted has reached the disk."""
    logs = [folder / name for name in LOGS if (folder / name).exists()]
    for log in logs:
        _sync(log)
    return {log.name: log.stat().st_size for log in logs}


def rewind(folder: Path, sizes: Mapping[str, int]) -> None:
    """Drops the rows of steps that will be done again."""
    for name in LOGS:
        if (log := folder / name).exists():
            os.truncate(log, min(sizes.get(name, 0), log.stat().st_size))
