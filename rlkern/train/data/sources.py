"""Finds the rows that a source names, and applies `--columns`. Values stay as they were written."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlkern.options import InputError
from rlkern.train.data.arrow import hub_rows, parquet_rows
from rlkern.train.data.header import python_rows
from rlkern.train.data.multiple_choice import settle_notation
from rlkern.train.data.row import ABSENT, Row
from rlkern.train.data.text_files import json_rows, table_rows

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_READERS = {
    ".jsonl": json_rows,
    ".json": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".parquet": parquet_rows,
}
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(?::[^:/]+){0,2}")


def _rows(source: str) -> Iterator[Row]:
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{source} is a folder; name a data file in it")
    if reader := _READERS.get(path.suffix.lower()):
        return reader(str(path))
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
