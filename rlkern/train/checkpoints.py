"""Checkpoints: safetensors files of whole tensors, and state.json. Nothing in them is executed.

checkpoints/S-N holds the trainable weights after N steps of stage S, and from N = 1 on the
optimiser's state. S-0 stays for as long as stage S runs, since it is that stage's reference.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlkern.head.checks import is_sharded
from rlkern.models.policy import whole
from rlkern.options import InputError
from rlkern.train import folder as files
from rlkern.train.run import Run

_FILE_BYTES = 1 << 31  # bounds the host memory that saving takes


@dataclass
class Position:
    stage: int = 0
    stage_step: int = 0
    step: int = 0  # over all stages
    seconds: float = 0.0
    logs: dict[str, int] = field(default_factory=dict)  # their sizes
    notes: dict[str, Any] = field(default_factory=dict)


def _parts(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.numel() * tensor.itemsize > _FILE_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.numel() * tensor.itemsize
    yield names


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self.run, self.folder = run, run.folder / "checkpoints"

    def _path(self, stage: int, stage_step: int) -> Path:
        return self.folder / f"{stage}-{stage_step}"

    def latest(self) -> Position:
        """Where the run continues from. The logs are cut back to there."""

        def find() -> Position:
            names = (re.fullmatch(r"(\d+)-(\d+)", path.name) for path in self.folder.glob("*"))
            found, at = [(int(name[1]), int(name[2])) for name in names if name], Position()
            if found:
                state = files.read_json(path := self._path(*max(found)) / "state.json")
                if state.pop("format", None) != files.FORMAT_VERSION:
                    raise InputError(f"{path} has a format that needs a later rlkern")
                at = Position(**state)
            files.rewind(self.run.folder, at.logs)
            return at

        return self.run.lead(find, self.run.folder)

    def save(self, at: Position, tensors: Mapping[str, Tensor]) -> None:
        run, path = self.run, self._path(at.stage, at.stage_step)
        with ExitStack() as stack:

            def begin() -> Path:
                partial = stack.enter_context(files.atomic(path))
                partial.mkdir()
                state = asdict(at) | {"logs": files.log_sizes(run.folder), "notes": run.notes}
                (partial / "state.json").write_text(
                    json.dumps({"format": files.FORMAT_VERSION} | state)
                )
                return partial

            def finish() -> None:
                stack.close()
                for old in list(self.folder.glob("*-*")):
                    if old.is_dir() and old not in (path, self._path(at.stage, 0)):
                        files.remove(old)

            partial = run.lead(begin, path)
            for number, names in enumerate(_parts(tensors)):
                gathered = ((name, whole(tensors[name])) for name in names)
                part = {name: own.cpu().contiguous() for name, own in gathered if run.leads}
                run.lead(lambda: save_file(part, partial / f"{number}.safetensors"), path)  # noqa: B023
            run.lead(finish, path)

    @torch.no_grad()
    def load(self, stage: int, stage_step: int, tensors: Mapping[str, Tensor]) -> None:
        path = self._path(stage, stage_step)
        with self.run.together(), ExitStack() as stack:
            try:
                parts = [
                    stack.enter_context(safe_open(p, "pt")) for p in path.glob("*.safetensors")
                ]
            except (OSError, SafetensorError) as error:
                raise InputError(f"the checkpoint {path} is damaged: {error}") from None
            homes = {name: part for part in parts for name in part.keys()}  # noqa: SIM118
            for name, tensor in tensors.items():
                saved = homes[name].get_tensor(name) if name in homes else None
                if saved is None or saved.shape != tensor.shape:
                    raise InputError(
                        f"the checkpoint {path} has no {name} of this model's shape, "
                        "or this machine cannot see it"
                    )
                tensor.copy_(_like(saved, tensor) if is_sharded(tensor) else saved)

    def clear(self) -> None:
        self.run.lead(lambda: files.remove(self.folder), self.folder)


def _like(saved: Tensor, sharded: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, sharded.device_mesh, sharded.placements, src_data_rank=None)
