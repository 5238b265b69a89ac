"""Reads what a report shows from run folders of any format, finished or not."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from rlkern.options import InputError
from rlkern.train.files import read_json, read_record, stored

Record = dict[str, Any]
SAMPLES = 8  # shown for each stage
HELD_OUT = 5  # prompts shown


@dataclass(frozen=True)
class Series:
    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))


@dataclass(frozen=True)
class RunFolder:
    label: str
    recipe: str
    config: Record
    summary: Record  # empty until the run finishes
    metrics: dict[str, dict[str, Series]]  # by stage, then by name
    samples: list[Record]
    held_out: dict[str, list[Record]]  # by moment
    held_out_metrics: dict[str, Series]  # by name


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def _object(data: bytes, place: str) -> Record:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({error})") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: not a JSON object")
    return record


def _log(path: Path) -> Iterator[Record]:
    """A log's rows. A last line with no end is one that a kill cut off, or is being written."""
    if not path.exists():
        return
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.isspace():
                    yield _object(line, f"{path}, line {number}")
            except InputError:
                if line.endswith(b"\n"):
                    raise


def _extend(named: dict[str, Series], step: float, row: Record) -> None:
    for name, value in row.items():
        if is_number(value):
            named[name].steps.append(step)
            named[name].values.append(value)


def _metrics(rows: Iterable[Record]) -> dict[str, dict[str, Series]]:
    """Steps count from each stage's start, so that runs line up whatever came before it."""
    stages: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(Series))
    firsts: dict[str, float] = {}
    for number, row in enumerate(rows, 1):
        stage, logged = str(row.pop("stage", "train")), row.pop("step", None)
        logged = logged if is_number(logged) else number
        named, step = stages[stage], max(1, logged - firsts.setdefault(stage, logged) + 1)
        _extend(named, step, row)
    return {stage: dict(named) for stage, named in stages.items()}


def _held_out_metrics(rows: Iterable[Record]) -> dict[str, Series]:
    named: dict[str, Series] = defaultdict(Series)
    for row in rows:
        if is_number(step := row.pop("step", None)):
            _extend(named, step, row)
    return dict(named)


def _samples(rows: Iterable[Record]) -> list[Record]:
    """Rows spread evenly over each stage, from its first to its last, in bounded memory."""
    kept: dict[str, list[Record]] = defaultdict(list)
    seen: dict[str, int] = defaultdict(int)
    strides: dict[str, int] = defaultdict(lambda: 1)
    last = {}
    for row in rows:
        stage = str(row.get("stage"))
        if seen[stage] % strides[stage] == 0:
            kept[stage].append(row)
        if len(kept[stage]) > 32 * SAMPLES:
            # By threes: a step logs an even number of rows, and twos would keep only its first.
            kept[stage], strides[stage] = kept[stage][::3], 3 * strides[stage]
        seen[stage] += 1
        last[stage] = row
    chosen = []
    for stage, spread in kept.items():
        spread[-1] = last[stage]
        places = {i * (len(spread) - 1) // (SAMPLES - 1) for i in range(SAMPLES)}
        chosen += [spread[place] for place in sorted(places)]
    return chosen


def _read(folder: Path, label: str) -> RunFolder:
    if (record := read_record(folder)) is None:
        raise InputError(f"{folder} is not a run folder: it has no run.json")
    path = folder / "summary.json"
    logs = {log.stem.removeprefix("eval-"): log for log in folder.glob("eval-*.jsonl")}
    moments = sorted(logs, key=lambda name: (name != "before", name == "after", name))
    return RunFolder(
        label,
        record["recipe"],
        stored(record["config"]),  # formats before 3 kept whole URLs
        read_json(path) if path.exists() else {},
        _metrics(_log(folder / "metrics.jsonl")),
        _samples(_log(folder / "samples.jsonl")),
        {moment: list(islice(_log(logs[moment]), HELD_OUT)) for moment in moments},
        _held_out_metrics(_log(folder / "held-out.jsonl")),
    )


def read_runs(names: Sequence[str]) -> list[RunFolder]:
    """Each is labelled with its folder's name, or with the path as given if names repeat."""
    folders = {Path(name).resolve(): name for name in names}
    short = len({folder.name for folder in folders}) == len(folders)
    return [_read(Path(name), folder.name if short else name) for folder, name in folders.items()]
