"""Finds the rows that a source names, and applies `--columns`. Values stay as they were written."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlkern.options import InputError
from rlkern.train.data.arrow import hub_rows, one_split, parquet_rows, saved_rows
from rlkern.train.data.header import python_rows
from rlkern.train.data.multiple_choice import settle_notation
from rlkern.train.data.row import ABSENT, Row
from rlkern.train.data.text_files import COMPRESSED, json_rows, table_rows

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_READERS = {
    ".jsonl": json_rows,
    ".json": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".parquet": parquet_rows,
}
_NOTES = ("dataset_info.json", "dataset_infos.json")  # what `datasets` keeps beside the data
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?)(?![a-z])"
)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(?::[^:/]+){0,2}")


def _format(path: Path) -> str:
    """The suffix that says how to read a file, or "" if there is none."""
    compressed = path.suffix in COMPRESSED
    suffix = (Path(path.stem) if compressed else path).suffix.lower()
    return suffix if suffix in _READERS and not (compressed and suffix == ".parquet") else ""


def _file_rows(paths: Iterable[Path]) -> Iterator[Row]:
    for path in paths:
        try:
            yield from _READERS[_format(path)](str(path))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None


def _data_files(source: str, pattern: str) -> list[Path]:
    paths = map(Path, sorted(glob.glob(pattern, recursive=True)))  # it leaves out hidden ones
    files = [path for path in paths if _format(path) and path.is_file() and path.name not in _NOTES]
    if not files:
        raise InputError(f"{source}: there is no file whose name ends in {', '.join(_READERS)}")
    return files


def _folder_rows(source: str, folder: Path, split: str) -> Iterator[Row]:
    if (folder / "dataset_dict.json").exists() or any(folder.glob("data-*.arrow")):
        return saved_rows(source, str(folder), split)
    splits = defaultdict[str, list[Path]](list)
    for path in _data_files(source, f"{glob.escape(str(folder))}/**/*"):
        named = _SPLIT.findall(str(path.relative_to(folder)).lower())
        splits[named[-1] if named else "train"].append(path)
    files = splits[one_split(source, splits, split)]
    for path in files:
        if (path.parent, _format(path)) != (files[0].parent, _format(files[0])):
            raise InputError(
                f"{source}: {files[0]} and {path} may not be shards of one data set; "
                f"name the files with a pattern, such as '{path.parent}/*{path.suffix}'"
            )
    return _file_rows(files)


def _rows(source: str) -> Iterator[Row]:
    path = Path(source).expanduser()
    folder, _, split = str(path).rpartition(":")
    if source and path.is_dir():
        return _folder_rows(source, path, "")
    if folder and Path(folder).is_dir() and not path.exists():
        return _folder_rows(source, Path(folder), split)
    if re.search(r"[*?[]", source) and not path.exists():
        return _file_rows(_data_files(source, str(path)))
    if _format(path):
        return _file_rows([path])
    if (name := _HUB_NAME.fullmatch(source)) and not Path(name[1]).is_dir():
        return hub_rows(source)
    problem = "" if path.exists() else "there is no such file; "
    raise InputError(
        f"{source}: {problem}a data file's name must end in {', '.join(_READERS)}, "
        "and a hub name is owner/name[:config][:split]"
    )


def _mapping(columns: str) -> dict[str, str]:
    """Each name as it was written, and its column in lower case."""
    mapping: dict[str, str] = {}
    for part in filter(str.strip, columns.split(",")):
        name, equals, column = map(str.strip, part.partition("="))
        if not (name and equals):
            raise InputError(f"columns must be like question=query,answer=gold, not {part!r}")
        if name.lower() in map(str.lower, mapping):
            raise InputError(f"columns sets {name!r} twice")
        mapping[name] = column.lower()
    return mapping


def _rename(rows: list[Row], mapping: dict[str, str]) -> None:
    """A name with no column is hidden from the readers, though a reward function still gets it."""
    hidden = [name.lower() for name, column in mapping.items() if not column]
    mapping = {name: column for name, column in mapping.items() if column}
    for column in [*mapping.values(), *hidden]:
        if all(row.get(column, ABSENT) is ABSENT for row in rows):
            raise InputError(f"{rows[0].missing(column)} (--columns names it)")
    mapped = {name.lower() for name in mapping}
    for row in rows:
        given = row.columns
        row.given = given | {
            spelling: given.get(column, row.get(column))
            for name, column in mapping.items()
            for spelling in (name, name.lower())
        }
        row.values.update({name.lower(): row.get(column) for name, column in mapping.items()})
        for name in hidden:
            row.values.pop(name, None)
        row.mapped = mapped


def read_rows(source: Source, columns: str | None = None) -> list[Row]:
    """Reads files, a hub data set, a list of dicts or a `datasets.Dataset`.

    `columns`, such as "question=query,answer=gold", says which column to read for a name.
    """
    mapping = _mapping(columns or "")
    if isinstance(source, str | os.PathLike):
        try:
            rows = list(_rows(name := os.fspath(source)))
        except OSError as error:
            raise InputError(f"{name}: {error.strerror or error}") from None
    else:
        name, rows = "the data", list(python_rows(source))
    if not rows:
        raise InputError(f"{name}: there are no rows")
    if mapping:
        _rename(rows, mapping)
    settle_notation(rows)
    return rows
