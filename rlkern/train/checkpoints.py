"""Checkpoints: safetensors files of whole tensors, and state.json. Nothing in them is executed.

checkpoints/S-N holds the trainable weights after N steps of stage S, and from N = 1 on the
optimiser's state. S-0 stays for as long as stage S can go on, since it is that stage's reference.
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
from rlkern.models.weights import whole
from rlkern.options import InputError
from rlkern.train import files
from rlkern.train.folder import Folder

_FILE_BYTES = 1 << 31  # bounds the host memory that saving takes


@dataclass
class Position:
    """How far a run has come."""

    stage: int = 0
    stage_step: int = 0
    step: int = 0  # over all stages
    seconds: float = 0.0
    evaluated: int = -1  # the last step that held-out.jsonl has a row for
    idle_steps: int = 0  # in a row, up to now, that had nothing to learn from
    logs: dict[str, int] = field(default_factory=dict)  # their sizes
    notes: dict[str, Any] = field(default_factory=dict)
    batches: list[Any] = field(default_factory=list)  # each rank's, between a batch's updates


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
    """The checkpoints of a run's folder. Any number of ranks can load what any number saved."""

    def __init__(self, folder: Folder) -> None:
        self.ranks, self.run_path, self.path = (
            folder.ranks,
            folder.path,
            folder.path / "checkpoints",
        )

    def _path(self, stage: int, stage_step: int) -> Path:
        return self.path / f"{stage}-{stage_step}"

    def latest(self) -> Position:
        """Where the run continues from."""

        def find() -> Position:
            names = (re.fullmatch(r"(\d+)-(\d+)", path.name) for path in self.path.glob("*"))
            if not (found := [(int(name[1]), int(name[2])) for name in names if name]):
                return Position()
            state = files.read_json(path := self._path(*max(found)) / "state.json")
            if state.pop("format", None) not in range(2, files.FORMAT_VERSION + 1):
                raise InputError(f"{path} has a format that needs a later rlkern")
            return Position(**state)

        return self.ranks.lead(find, self.run_path)

    def rewind(self, at: Position) -> None:
        """Cuts the logs back to a checkpoint."""
        self.ranks.lead(lambda: files.rewind(self.run_path, at.logs), self.run_path)

    def save(self, at: Position, tensors: Mapping[str, Tensor]) -> None:
        ranks, path = self.ranks, self._path(at.stage, at.stage_step)
        with ExitStack() as stack:

            def begin() -> Path:
                partial = stack.enter_context(files.atomic(path))
                partial.mkdir()
                state = asdict(at) | {"logs": files.log_sizes(self.run_path)}
                (partial / "state.json").write_text(
                    json.dumps({"format": files.FORMAT_VERSION} | state)
                )
                return partial

            def finish() -> None:
                stack.close()
                for old in list(self.path.glob("*-*")):
                    if old.is_dir() and old not in (path, self._path(at.stage, 0)):
                        files.remove(old)

            partial = ranks.lead(begin, path)
            for number, names in enumerate(_parts(tensors)):
                gathered = ((name, whole(tensors[name])) for name in names)
                part = {name: value.cpu().contiguous() for name, value in gathered if ranks.leads}
                ranks.lead(lambda: save_file(part, partial / f"{number}.safetensors"), path)  # noqa: B023
            ranks.lead(finish, path)

    @torch.no_grad()
    def load(self, stage: int, stage_step: int, tensors: Mapping[str, Tensor]) -> None:
        path = self._path(stage, stage_step)
        with self.ranks.together(), ExitStack() as stack:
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


def _like(saved: Tensor, sharded: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, sharded.device_mesh, sharded.placements, src_data_rank=None)
